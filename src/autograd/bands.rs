//! A picture too large for the device, computed a band of rows at a time.
//!
//! Bands are lazy: layers stack up as functions from rows to a tensor, and run only when a norm
//! needs the whole picture's statistics or the stage ends. Convolutions ask for the neighbouring
//! rows that they need, and statistics merge exactly, so there are no seams.

use std::ops::Range;
use std::rc::Rc;

use lorakiln_shaders::{DType, Device, Tensor, layout};

#[derive(Clone)]
pub struct Bands {
    /// [1, H, W, C]
    pub shape: [usize; 4],
    dtype: DType,
    device: Device,
    limit: usize,
    /// The most elements that any layer holds for one row of the result.
    row_cost: usize,
    rows: Rc<dyn Fn(Range<usize>) -> Tensor>,
    /// The picture itself, if nothing is left to compute.
    stored: Option<Tensor>,
}

impl Bands {
    /// The bands of a picture that lies on `device` or on its host.
    pub fn of(picture: Tensor, device: &Device, limit: usize) -> Self {
        let shape @ [pictures, _, width, channels] = picture.dims();
        assert_eq!(pictures, 1, "bands are for one picture at a time");
        let source = picture.clone();
        let target = device.clone();
        let rows = move |rows: Range<usize>| match source.device().is_cpu() {
            true => source.part_to(
                &target,
                rows.start * width * channels,
                &[1, rows.len(), width, channels],
            ),
            false => layout::narrow(&source, 1, rows),
        };
        let dtype = picture.dtype();
        let device = device.clone();
        Self {
            shape,
            dtype,
            device,
            limit,
            row_cost: width * channels,
            rows: Rc::new(rows),
            stored: Some(picture),
        }
    }

    /// A picture of `shape`, whose rows `compute` makes from some of these.
    pub fn derive(
        self,
        shape: [usize; 4],
        compute: impl Fn(&Self, Range<usize>) -> Tensor + 'static,
    ) -> Self {
        let row_cost = (self.row_cost * self.shape[1]).div_ceil(shape[1]).max(shape[2] * shape[3]);
        let dtype = self.dtype;
        let device = self.device.clone();
        let limit = self.limit;
        Self {
            shape,
            dtype,
            device,
            limit,
            row_cost,
            rows: Rc::new(move |rows| compute(&self, rows)),
            stored: None,
        }
    }

    /// The same pixels, each changed by itself to `channels` channels.
    pub fn map(self, channels: usize, change: impl Fn(Tensor) -> Tensor + 'static) -> Self {
        let shape = [1, self.shape[1], self.shape[2], channels];
        self.derive(shape, move |source, rows| change(source.rows(rows)))
    }

    pub fn rows(&self, rows: Range<usize>) -> Tensor {
        (self.rows)(rows)
    }

    /// Shows each band to `visit`, and returns bands that need no more computing.
    pub fn measured(self, visit: impl FnMut(&Tensor)) -> Self {
        let device = self.device.clone();
        let limit = self.limit;
        if self.stored.is_some() {
            self.for_each_band(visit, |_, _| ());
            return self;
        }
        Self::of(self.settle(visit), &device, limit)
    }

    /// Computes the picture: on the device if it is small enough, or else on the host.
    pub fn settle(self, visit: impl FnMut(&Tensor)) -> Tensor {
        if self.shape.iter().product::<usize>() * self.dtype.size() <= self.limit {
            return self.gather(visit);
        }
        let mut picture = Tensor::empty(self.device.host(), &self.shape, self.dtype);
        self.for_each_band(visit, |row, band| {
            band.download(&mut picture, row * self.shape[2] * self.shape[3])
        });
        picture
    }

    /// Computes the picture on the device, whatever its size.
    pub fn gather(self, visit: impl FnMut(&Tensor)) -> Tensor {
        let mut picture = Tensor::empty(&self.device, &self.shape, self.dtype);
        self.for_each_band(visit, |row, band| layout::slice_assign(&mut picture, 1, row, &band));
        picture
    }

    fn for_each_band(&self, mut visit: impl FnMut(&Tensor), mut keep: impl FnMut(usize, Tensor)) {
        // Two rows are left for the neighbours that a convolution reads.
        let height = (self.limit / (self.row_cost * self.dtype.size())).saturating_sub(2).max(1);
        for row in (0..self.shape[1]).step_by(height) {
            let band = self.rows(row..self.shape[1].min(row + height));
            visit(&band);
            keep(row, band);
        }
    }
}
