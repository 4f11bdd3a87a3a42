//! What CUDA has beyond CubeCL: a library for matmul, and copies that overlap with kernels.
//!
//! Both need the stream that CubeCL launches on. Its client hides that, but its server runs any
//! task in order with the launches, and there the stream is at hand.

pub mod cublas;
mod link;

use std::sync::{Arc, OnceLock};

use cubecl::client::Client;
use cubecl::server::{BufferBinding, Handle, ServerStorage};
use cubecl_common::device_handle::DeviceHandle;
use cubecl_environment::stream::StreamId;
use cubecl_server::stream::WriteScoped;
use cudarc::driver::sys::CUstream;
use cudarc::driver::{CudaContext, DriverError};

use self::cublas::{Cublas, Gemm};
pub use self::link::Link;
use super::card::{Failure, driver_error, keep_failure};
use crate::DeviceError;

type Server = <cubecl::cuda::CudaRuntime as cubecl::__private::Runtime>::Server;

pub struct Cuda {
    server: DeviceHandle<Server>,
    stream: StreamId,
    index: usize,
    failure: Failure,
    cublas: OnceLock<Option<Arc<Cublas>>>,
    link: OnceLock<Option<Link>>,
}

/// CubeCL's server, on its own thread, between two launches.
struct Turn<'a> {
    server: &'a mut Server,
    stream: StreamId,
}

impl Cuda {
    pub(super) fn new(client: &Client, stream: StreamId, index: usize, failure: Failure) -> Self {
        let server = DeviceHandle::new(client.service_id().device);
        Self { server, stream, index, failure, cublas: OnceLock::new(), link: OnceLock::new() }
    }

    /// The library, if it is installed.
    pub fn cublas(&self) -> Option<&Arc<Cublas>> {
        self.cublas.get_or_init(|| Cublas::open(self.context()?).map(Arc::new)).as_ref()
    }

    /// The second stream, unless the system has no pinned memory for it.
    pub(super) fn link(&self) -> Option<&Link> {
        self.link.get_or_init(|| Link::open(self.context()?).ok()).as_ref()
    }

    /// Queues a product among the launches, so that a graph which is being recorded holds it too.
    pub fn multiply(&self, gemm: Gemm) {
        let library = self.cublas().expect("only a card that has the library uses it").clone();
        let (stream, failure) = (self.stream, self.failure.clone());
        self.server.submit(move |server| {
            keep_failure(&failure, library.multiply(&mut Turn { server, stream }, gemm))
        });
    }

    pub(super) fn upload(&self, link: &Link, to: &Handle, bytes: &[u8]) -> Result<(), DeviceError> {
        link.upload(self.address(to)?, bytes).map_err(link_error)
    }

    pub(super) fn download(
        &self,
        link: &Link,
        from: &Handle,
        bytes: &mut [u8],
    ) -> Result<(), DeviceError> {
        link.download(self.address(from)?, bytes).map_err(link_error)
    }

    pub(super) fn join(&self, link: &Link) -> Result<(), DeviceError> {
        self.in_turn(|turn| link.join(turn.stream()?).map_err(link_error))
    }

    pub(super) fn wait_for_link(&self) -> Result<(), DeviceError> {
        self.link.get().and_then(Option::as_ref).map_or(Ok(()), Link::wait).map_err(link_error)
    }

    fn address(&self, handle: &Handle) -> Result<u64, DeviceError> {
        let binding = handle.clone().binding();
        self.in_turn(|turn| turn.address(binding))
    }

    /// Does `task` once every launch so far has reached the driver.
    fn in_turn<R: Send>(
        &self,
        task: impl FnOnce(&mut Turn) -> Result<R, DeviceError> + Send,
    ) -> Result<R, DeviceError> {
        let stream = self.stream;
        let done = self.server.submit_blocking(move |server| task(&mut Turn { server, stream }));
        done.map_err(|error| DeviceError::Driver(format!("CubeCL's thread failed: {error:?}")))?
    }

    fn context(&self) -> Option<Arc<CudaContext>> {
        CudaContext::new(self.index).ok()
    }
}

impl Turn<'_> {
    /// An error if a launch that was to write this memory failed.
    fn address(&mut self, binding: BufferBinding) -> Result<u64, DeviceError> {
        Ok(self.server.get_resource(binding, self.stream).map_err(driver_error)?.resource().ptr)
    }

    fn stream(&mut self) -> Result<CUstream, DeviceError> {
        let streams = self.server.write_streams().resolve(self.stream, std::iter::empty());
        Ok(streams.map_err(driver_error)?.current().sys)
    }
}

fn link_error(error: DriverError) -> DeviceError {
    DeviceError::Driver(format!("a copy failed: {:?}", error.0))
}
