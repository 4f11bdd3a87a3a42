//! NVIDIA's cuBLASLt, for the largest products, where it is installed.
//!
//! CubeCL does not give out its stream. So the library has its own, and events on the whole context
//! order the two on the card, with no wait by the host.

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;

use cubecl::client::Client;
use cubecl::server::Handle;
use cudarc::cublaslt::result as lt;
use cudarc::cublaslt::sys::cublasLtMatmulDescAttributes_t::CUBLASLT_MATMUL_DESC_TRANSA;
use cudarc::cublaslt::sys::{self, cublasComputeType_t, cudaDataType};
use cudarc::driver::{self, CudaContext, CudaEvent, CudaSlice, CudaStream, DevicePtr};

use crate::{DType, DeviceError};

type Server = <cubecl::cuda::CudaRuntime as cubecl::__private::Runtime>::Server;

/// What NVIDIA advises for its fastest kernels.
const WORKSPACE: usize = 32 << 20;
/// The first driver with events on a context.
const CUDA_12_5: i32 = 12_050;

pub struct Cublas {
    handle: sys::cublasLtHandle_t,
    stream: Arc<CudaStream>,
    events: [CudaEvent; 2],
    workspace: CudaSlice<u8>,
}

// SAFETY: the library lets any thread use a handle.
unsafe impl Send for Cublas {}
// SAFETY: as above.
unsafe impl Sync for Cublas {}

/// A dense matrix as the library sees it, column by column.
pub struct Operand<'a> {
    pub memory: &'a Handle,
    pub dtype: DType,
    pub rows: usize,
    pub columns: usize,
}

impl Cublas {
    /// The library on the card with this number, if it and a driver new enough are there.
    pub fn open(index: usize) -> Option<Self> {
        let mut version = 0;
        // SAFETY: these only ask the driver, which is loaded, and try to load the library.
        let usable = unsafe {
            driver::sys::cuDriverGetVersion(&raw mut version).result().is_ok()
                && version >= CUDA_12_5
                && sys::is_culib_present()
        };
        let context = usable.then(|| CudaContext::new(index).ok())??;
        // SAFETY: the workspace is used on one stream only.
        unsafe { context.disable_event_tracking() };
        let stream = context.new_stream().ok()?;
        Some(Self {
            events: [context.new_event(None).ok()?, context.new_event(None).ok()?],
            workspace: stream.alloc_zeros(WORKSPACE).ok()?,
            handle: lt::create_handle().ok()?,
            stream,
        })
    }

    /// Sets `out` to `a * b`, or with `add` adds that to it. With `transposed`, `a` is.
    pub fn multiply(
        &self,
        client: &Client,
        [a, b, out]: [Operand; 3],
        transposed: bool,
        add: bool,
    ) -> Result<(), DeviceError> {
        // Asking for an address also has CubeCL issue the launches that it has queued.
        let address = |operand: &Operand| {
            let held = client.get_resource::<Server>(operand.memory.clone()).map_err(failure)?;
            Ok(held.resource().ptr as *mut c_void)
        };
        let addresses = [address(&a)?, address(&b)?, address(&out)?];
        let (context, [before, after]) = (self.stream.context(), &self.events);
        context.bind_to_thread().map_err(failure)?;
        let (workspace, _in_use) = self.workspace.device_ptr(&self.stream);
        let (one, beta, operation) = (1.0f32, f32::from(add), i32::from(transposed));
        let (a, b, out) = (Layout::of(&a)?, Layout::of(&b)?, Layout::of(&out)?);
        let plan = lt::create_matmul_desc(
            cublasComputeType_t::CUBLAS_COMPUTE_32F,
            cudaDataType::CUDA_R_32F,
        );
        let plan = Plan(plan.map_err(failure)?);
        // SAFETY: each layout describes the memory at its address, and the events keep every other
        // stream away from it meanwhile.
        unsafe {
            let operation = (&raw const operation).cast();
            lt::set_matmul_desc_attribute(plan.0, CUBLASLT_MATMUL_DESC_TRANSA, operation, 4)
                .map_err(failure)?;
            driver::sys::cuCtxRecordEvent(context.cu_ctx(), before.cu_event())
                .result()
                .map_err(failure)?;
            self.stream.wait(before).map_err(failure)?;
            lt::matmul(
                self.handle,
                plan.0,
                (&raw const one).cast(),
                (&raw const beta).cast(),
                addresses[0],
                a.0,
                addresses[1],
                b.0,
                addresses[2],
                out.0,
                addresses[2],
                out.0,
                ptr::null(),
                workspace as *mut c_void,
                WORKSPACE,
                self.stream.cu_stream().cast(),
            )
            .map_err(failure)?;
            after.record(&self.stream).map_err(failure)?;
            driver::sys::cuCtxWaitEvent(context.cu_ctx(), after.cu_event())
                .result()
                .map_err(failure)
        }
    }
}

impl Drop for Cublas {
    fn drop(&mut self) {
        // SAFETY: the handle is ours, and is destroyed once.
        unsafe { lt::destroy_handle(self.handle) }.ok();
    }
}

struct Layout(sys::cublasLtMatrixLayout_t);

impl Layout {
    fn of(&Operand { dtype, rows, columns, .. }: &Operand) -> Result<Self, DeviceError> {
        let kind = match dtype {
            DType::F32 => cudaDataType::CUDA_R_32F,
            DType::F16 => cudaDataType::CUDA_R_16F,
            DType::BF16 => cudaDataType::CUDA_R_16BF,
        };
        lt::create_matrix_layout(kind, rows as u64, columns as u64, rows as i64)
            .map(Self)
            .map_err(failure)
    }
}

impl Drop for Layout {
    fn drop(&mut self) {
        // SAFETY: as for the handle.
        unsafe { lt::destroy_matrix_layout(self.0) }.ok();
    }
}

struct Plan(sys::cublasLtMatmulDesc_t);

impl Drop for Plan {
    fn drop(&mut self) {
        // SAFETY: as for the handle.
        unsafe { lt::destroy_matmul_desc(self.0) }.ok();
    }
}

fn failure(error: impl std::fmt::Debug) -> DeviceError {
    DeviceError::Driver(format!("cuBLASLt failed: {error:?}"))
}
