//! What CUDA has beyond CubeCL: a library for matmul, and copies that overlap with kernels.
//!
//! Both need the stream that CubeCL launches on. Its client hides that, but its server runs any
//! task in order with the launches, and there the stream is at hand.

mod copy_stream;
pub mod cublas;

use std::sync::{Arc, OnceLock};

use cubecl::client::Client;
use cubecl::server::{BufferBinding, Handle, ServerStorage};
use cubecl_common::device_handle::DeviceHandle;
use cubecl_environment::stream::StreamId;
use cubecl_server::stream::WriteScoped;
use cudarc::driver::sys::CUstream;
use cudarc::driver::{CudaContext, DriverError};

pub use self::copy_stream::CopyStream;
use self::cublas::{Cublas, Gemm};
use super::card::{Failure, driver_error, keep_failure};
use crate::DeviceError;

type Server = <cubecl::cuda::CudaRuntime as cubecl::__private::Runtime>::Server;

pub struct Cuda {
    server: DeviceHandle<Server>,
    stream: StreamId,
    index: usize,
    failure: Failure,
    cublas: OnceLock<Option<Arc<Cublas>>>,
    copy_stream: OnceLock<Option<CopyStream>>,
}

/// CubeCL's server, on its own thread, between two launches.
struct ServerAccess<'a> {
    server: &'a mut Server,
    stream: StreamId,
}

impl Cuda {
    pub(super) fn new(client: &Client, stream: StreamId, index: usize, failure: Failure) -> Self {
        let server = DeviceHandle::new(client.service_id().device);
        Self {
            server,
            stream,
            index,
            failure,
            cublas: OnceLock::new(),
            copy_stream: OnceLock::new(),
        }
    }

    /// The library, if it is installed.
    pub fn cublas(&self) -> Option<&Arc<Cublas>> {
        self.cublas.get_or_init(|| Cublas::open(self.context()?).map(Arc::new)).as_ref()
    }

    /// The second stream, unless the system has no pinned memory for it.
    pub(super) fn copy_stream(&self) -> Option<&CopyStream> {
        self.copy_stream.get_or_init(|| CopyStream::open(self.context()?).ok()).as_ref()
    }

    /// Queues a matmul among the launches, so that a graph which is being recorded holds it too.
    pub fn multiply(&self, gemm: Gemm) {
        let library = self.cublas().expect("only a card that has the library uses it").clone();
        let stream = self.stream;
        let failure = self.failure.clone();
        self.server.submit(move |server| {
            keep_failure(&failure, library.multiply(&mut ServerAccess { server, stream }, gemm))
        });
    }

    pub(super) fn upload(
        &self,
        copy_stream: &CopyStream,
        to: &Handle,
        bytes: &[u8],
    ) -> Result<(), DeviceError> {
        copy_stream.upload(self.address(to)?, bytes).map_err(copy_stream_error)
    }

    pub(super) fn download(
        &self,
        copy_stream: &CopyStream,
        from: &Handle,
        bytes: &mut [u8],
    ) -> Result<(), DeviceError> {
        copy_stream.download(self.address(from)?, bytes).map_err(copy_stream_error)
    }

    pub(super) fn join(&self, copy_stream: &CopyStream) -> Result<(), DeviceError> {
        self.on_server_thread(|access| {
            copy_stream.join(access.stream()?).map_err(copy_stream_error)
        })
    }

    pub(super) fn wait_for_copy_stream(&self) -> Result<(), DeviceError> {
        self.copy_stream
            .get()
            .and_then(Option::as_ref)
            .map_or(Ok(()), CopyStream::wait)
            .map_err(copy_stream_error)
    }

    fn address(&self, handle: &Handle) -> Result<u64, DeviceError> {
        let binding = handle.clone().binding();
        self.on_server_thread(|access| access.address(binding))
    }

    /// Does `task` once every launch so far has reached the driver.
    fn on_server_thread<R: Send>(
        &self,
        task: impl FnOnce(&mut ServerAccess) -> Result<R, DeviceError> + Send,
    ) -> Result<R, DeviceError> {
        let stream = self.stream;
        let done =
            self.server.submit_blocking(move |server| task(&mut ServerAccess { server, stream }));
        done.map_err(|error| DeviceError::Driver(format!("CubeCL's thread failed: {error:?}")))?
    }

    fn context(&self) -> Option<Arc<CudaContext>> {
        CudaContext::new(self.index).ok()
    }
}

impl ServerAccess<'_> {
    /// An error if a launch that was to write this memory failed.
    fn address(&mut self, binding: BufferBinding) -> Result<u64, DeviceError> {
        Ok(self.server.get_resource(binding, self.stream).map_err(driver_error)?.resource().ptr)
    }

    fn stream(&mut self) -> Result<CUstream, DeviceError> {
        let streams = self.server.write_streams().resolve(self.stream, std::iter::empty());
        Ok(streams.map_err(driver_error)?.current().sys)
    }
}

fn copy_stream_error(error: DriverError) -> DeviceError {
    DeviceError::Driver(format!("a copy failed: {:?}", error.0))
}
