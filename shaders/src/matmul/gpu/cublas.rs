//! Hands a large product to cuBLASLt.

use super::{Job, Launch};
use crate::gpu::cuda::cublas::{Gemm, Operand};
use crate::matmul::form::{Factor, Form};
use crate::matmul::{Matmul, Matrix, strategy};

pub fn multiply(launch: &Launch, job: &Job) {
    let Matmul { a, b, tail, bias, earlier, .. } = job.matmul;
    let has_more = tail.is_some() || bias.is_some();
    if has_more {
        // With nothing to sum over, our own kernel writes just the other terms. Its smallest tile
        // serves every size, as there is nothing for a larger one to read less often.
        let form = Form::of(job);
        let [left, right] = [form.a, form.b].map(|own| Factor { rows: 64, ..own });
        let kernel = strategy::own_kernel(launch.card, &Form { a: left, b: right, ..form });
        let rest = Matmul { a: Matrix { columns: 0, ..a }, ..job.matmul };
        launch.run(&[Job { matmul: rest, ..*job }], &[kernel], false);
    }
    let operand = |matrix: Matrix| Operand {
        memory: matrix.tensor.handle().clone(),
        dtype: matrix.tensor.dtype(),
        rows: matrix.pitch(),
        columns: matrix.rows * matrix.columns / matrix.pitch(),
    };
    let earlier = if has_more || job.adds { Some(job.out) } else { earlier };
    // It counts as a launch, and opens any recording.
    launch.card.launch();
    // Read column by column, a matrix is its transpose. So the library computes outᵀ = b aᵀ.
    launch.card.cuda().expect("only CUDA has the library").multiply(Gemm {
        factors: [b, a].map(operand),
        transposed: [!b.transposed, a.transposed],
        earlier: earlier.map(|own| own.handle().clone()),
        out: operand(Matrix::within(job.out, 0, a.rows, b.rows)),
    });
}
