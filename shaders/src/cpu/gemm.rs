//! One thread's matrix product, on the `gemm` crate.

/// A matrix in a slice.
#[derive(Clone, Copy)]
pub struct Mat<'a> {
    data: &'a [f32],
    rows: usize,
    columns: usize,
    row_stride: usize,
    column_stride: usize,
}

impl<'a> Mat<'a> {
    /// Rows of `columns` elements, `pitch` apart.
    pub fn new(data: &'a [f32], rows: usize, columns: usize, pitch: usize) -> Self {
        assert!(rows > 0 && (rows - 1) * pitch + columns <= data.len());
        Self { data, rows, columns, row_stride: pitch, column_stride: 1 }
    }

    /// All of `data`, in rows of `columns` elements.
    pub fn dense(data: &'a [f32], columns: usize) -> Self {
        Self::new(data, data.len() / columns, columns, columns)
    }

    pub fn t(self) -> Self {
        let Self { data, rows, columns, row_stride, column_stride } = self;
        Self {
            data,
            rows: columns,
            columns: rows,
            row_stride: column_stride,
            column_stride: row_stride,
        }
    }
}

/// Sets the dense matrix `out` to `scale * a * b`, or with `add` adds that to it.
pub fn gemm(out: &mut [f32], add: bool, scale: f32, a: Mat, b: Mat) {
    assert!(a.columns == b.rows && out.len() == a.rows * b.columns);
    // SAFETY: `Mat::new` and the assertion above bound all three matrices.
    unsafe {
        gemm::gemm(
            a.rows,
            b.columns,
            a.columns,
            out.as_mut_ptr(),
            1,
            b.columns as isize,
            add,
            a.data.as_ptr(),
            a.column_stride as isize,
            a.row_stride as isize,
            b.data.as_ptr(),
            b.column_stride as isize,
            b.row_stride as isize,
            1.0,
            scale,
            false,
            false,
            false,
            gemm::Parallelism::None,
        );
    }
}
