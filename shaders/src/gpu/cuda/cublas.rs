//! NVIDIA's cuBLASLt, for large matmuls, where it is installed.

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;

use cubecl::server::Handle;
use cudarc::cublaslt::result as lt;
use cudarc::cublaslt::sys::cublasLtMatmulDescAttributes_t::{
    CUBLASLT_MATMUL_DESC_TRANSA, CUBLASLT_MATMUL_DESC_TRANSB,
};
use cudarc::cublaslt::sys::{self, cublasComputeType_t, cudaDataType};
use cudarc::driver::{CudaContext, result};

use super::ServerAccess;
use crate::{DType, DeviceError};

/// What NVIDIA advises for its fastest kernels.
const WORKSPACE: usize = 32 << 20;

pub struct Cublas {
    handle: sys::cublasLtHandle_t,
    context: Arc<CudaContext>,
    workspace: u64,
}

// SAFETY: the library lets any thread use a handle.
unsafe impl Send for Cublas {}
// SAFETY: as above.
unsafe impl Sync for Cublas {}

/// A dense matrix as the library sees it, column by column.
pub struct Operand {
    pub memory: Handle,
    pub dtype: DType,
    pub rows: usize,
    pub columns: usize,
}

/// `out = a * b + addend`
pub struct Gemm {
    pub factors: [Operand; 2],
    pub transposed: [bool; 2],
    /// It lies as `out` does, and may be `out` itself.
    pub addend: Option<Handle>,
    pub out: Operand,
}

impl Cublas {
    pub(super) fn open(context: Arc<CudaContext>) -> Option<Self> {
        // SAFETY: this only tries to load the library.
        unsafe { sys::is_culib_present() }.then_some(())?;
        context.bind_to_thread().ok()?;
        let mut library = Self { handle: lt::create_handle().ok()?, context, workspace: 0 };
        // SAFETY: only the library uses this memory, and on one stream.
        library.workspace = unsafe { result::malloc_sync(WORKSPACE) }.ok()?;
        Some(library)
    }

    pub(super) fn multiply(
        &self,
        access: &mut ServerAccess,
        gemm: Gemm,
    ) -> Result<(), DeviceError> {
        let Gemm { factors: [a, b], transposed, addend, out } = gemm;
        let layouts = [Layout::of(&a)?, Layout::of(&b)?, Layout::of(&out)?];
        let alpha = 1.0f32;
        let beta = f32::from(addend.is_some());
        let addend = addend.unwrap_or_else(|| out.memory.clone());
        let [a, b, addend, out] = [a.memory, b.memory, addend, out.memory]
            .map(|memory| access.address(memory.binding()).map(|address| address as *mut c_void));
        let plan = lt::create_matmul_desc(
            cublasComputeType_t::CUBLAS_COMPUTE_32F,
            cudaDataType::CUDA_R_32F,
        );
        let plan = Plan(plan.map_err(failure)?);
        let attributes = [CUBLASLT_MATMUL_DESC_TRANSA, CUBLASLT_MATMUL_DESC_TRANSB];
        // SAFETY: each layout describes the memory at its address, which no other stream uses.
        unsafe {
            for (attribute, operation) in attributes.into_iter().zip(transposed.map(i32::from)) {
                lt::set_matmul_desc_attribute(plan.0, attribute, (&raw const operation).cast(), 4)
                    .map_err(failure)?;
            }
            lt::matmul(
                self.handle,
                plan.0,
                (&raw const alpha).cast(),
                (&raw const beta).cast(),
                a?,
                layouts[0].0,
                b?,
                layouts[1].0,
                addend?,
                layouts[2].0,
                out?,
                layouts[2].0,
                ptr::null(),
                self.workspace as *mut c_void,
                WORKSPACE,
                access.stream()?.cast(),
            )
            .map_err(failure)
        }
    }
}

impl Drop for Cublas {
    fn drop(&mut self) {
        self.context.bind_to_thread().ok();
        // SAFETY: both are ours, and are given back once. Freeing waits for the card.
        unsafe {
            lt::destroy_handle(self.handle).ok();
            result::free_sync(self.workspace).ok();
        }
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
