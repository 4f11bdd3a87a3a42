//! Hands a large matmul to cuBLASLt.

use super::{Job, Launch};
use crate::gpu::cuda::cublas::{Gemm, Operand};
use crate::matmul::form::{Factor, Form};
use crate::matmul::{Matmul, Matrix, strategy};

pub fn multiply(launch: &Launch, job: &Job) {
    let Matmul { a, b, lora, bias, addend, .. } = job.matmul;
    let has_more = lora.is_some() || bias.is_some();
    if has_more {
        // With nothing to sum over, our own kernel writes just the other terms. Its smallest tile
        // serves every size, as there is nothing for a larger one to read less often.
        let form = Form::of(job);
        let [left, right] = [form.a, form.b].map(|factor| Factor { rows: 64, ..factor });
        let kernel =
            strategy::kernel_without_cublas(launch.card, &Form { a: left, b: right, ..form });
        let rest = Matmul { a: Matrix { columns: 0, ..a }, ..job.matmul };
        launch.run(&[Job { matmul: rest, ..*job }], &[kernel], false);
    }
    let operand = |matrix: Matrix| Operand {
        memory: matrix.tensor.handle().clone(),
        dtype: matrix.tensor.dtype(),
        rows: matrix.pitch(),
        columns: matrix.rows * matrix.columns / matrix.pitch(),
    };
    let addend = if has_more || job.adds { Some(job.out) } else { addend };
    // It counts as a launch, and opens any recording.
    launch.card.launch();
    // Read column by column, a matrix is its transpose. So the library computes outᵀ = b aᵀ.
    launch.card.cuda().expect("only CUDA has the library").multiply(Gemm {
        factors: [b, a].map(operand),
        transposed: [!b.transposed, a.transposed],
        addend: addend.map(|tensor| tensor.handle().clone()),
        out: operand(Matrix::within(job.out, 0, a.rows, b.rows)),
    });
}
