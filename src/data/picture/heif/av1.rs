//! One frame of AV1, decoded by rav1d, which offers only dav1d's C interface.

use std::mem::MaybeUninit;
use std::ptr::NonNull;
use std::slice;

use rav1d::include::dav1d::data::Dav1dData;
use rav1d::include::dav1d::dav1d::{Dav1dLogger, Dav1dSettings};
use rav1d::include::dav1d::headers::{
    DAV1D_PIXEL_LAYOUT_I400, DAV1D_PIXEL_LAYOUT_I420, DAV1D_PIXEL_LAYOUT_I422,
};
use rav1d::include::dav1d::picture::Dav1dPicture;
use rav1d::src::lib as dav1d;

use super::yuv::Coding;
use crate::data::colour::cicp::Cicp;
use crate::data::picture::{Flaw, damaged};

pub struct Frame(Dav1dPicture);

impl Frame {
    /// A frame of more than `max_pixels` counts as damaged.
    pub fn decode(bytes: &[u8], max_pixels: usize) -> Result<Self, Flaw> {
        let undecodable = || damaged("its AV1 data cannot be decoded");
        if bytes.is_empty() {
            return Err(undecodable());
        }
        let mut settings = settings(max_pixels);
        let mut context = None;
        let mut data = Dav1dData::default();
        let mut frame = Self(Dav1dPicture::default());
        // SAFETY: every pointer is to a local value, the buffer is as long as `bytes`, and the
        // context is used only while it is open. The frame keeps its own pixels alive.
        unsafe {
            let opened = dav1d::dav1d_open(at(&mut context), at(&mut settings)).0 == 0;
            let buffer = dav1d::dav1d_data_create(at(&mut data), bytes.len());
            if opened && !buffer.is_null() {
                buffer.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
                // The first call only starts the threads' work, and the second waits for it.
                if dav1d::dav1d_send_data(context, at(&mut data)).0 == 0 {
                    (0..2).any(|_| dav1d::dav1d_get_picture(context, at(&mut frame.0)).0 == 0);
                }
            }
            dav1d::dav1d_data_unref(at(&mut data));
            dav1d::dav1d_close(at(&mut context));
        }
        if frame.0.data[0].is_some() { Ok(frame) } else { Err(undecodable()) }
    }

    pub fn width(&self) -> usize {
        self.0.p.w as usize
    }

    pub fn height(&self) -> usize {
        self.0.p.h as usize
    }

    pub fn bits(&self) -> u32 {
        self.0.p.bpc as u32
    }

    /// How often the chroma planes are halved across and down. A grey frame has none.
    pub fn chroma_shifts(&self) -> Option<[usize; 2]> {
        match self.0.p.layout {
            DAV1D_PIXEL_LAYOUT_I400 => None,
            DAV1D_PIXEL_LAYOUT_I420 => Some([1, 1]),
            DAV1D_PIXEL_LAYOUT_I422 => Some([1, 0]),
            _ => Some([0, 0]),
        }
    }

    pub fn coding(&self) -> Coding {
        // SAFETY: a decoded frame holds on to its sequence's header.
        let header = unsafe { self.0.seq_hdr.expect("the frame is decoded").as_ref() };
        Coding {
            space: Cicp { primaries: header.pri as u16, transfer: header.trc as u16 },
            matrix: header.mtrx as u16,
            is_full_range: header.color_range != 0,
        }
    }

    /// The samples in one of a plane's own rows.
    pub fn row(&self, plane: usize, y: usize) -> Vec<f32> {
        let [x_shift, y_shift] = self.chroma_shifts().filter(|_| plane > 0).unwrap_or_default();
        assert!(y < self.height().div_ceil(1 << y_shift));
        let len = self.width().div_ceil(1 << x_shift);
        let start = self.0.data[plane].expect("the frame has this plane").as_ptr();
        // SAFETY: the plane has this row, of `len` samples that take two bytes above eight bits.
        unsafe {
            let row = start.byte_offset(y as isize * self.0.stride[plane.min(1)]);
            match self.bits() {
                8 => slice::from_raw_parts(row.cast::<u8>(), len)
                    .iter()
                    .map(|it| f32::from(*it))
                    .collect(),
                _ => slice::from_raw_parts(row.cast::<u16>(), len)
                    .iter()
                    .map(|it| f32::from(*it))
                    .collect(),
            }
        }
    }
}

impl Drop for Frame {
    fn drop(&mut self) {
        // SAFETY: it is empty, or came from `dav1d_get_picture`.
        unsafe { dav1d::dav1d_picture_unref(at(&mut self.0)) }
    }
}

fn settings(max_pixels: usize) -> Dav1dSettings {
    let mut defaults = MaybeUninit::uninit();
    // SAFETY: the call fills in every field, and a logger without a callback is silent.
    let (defaults, logger) = unsafe {
        dav1d::dav1d_default_settings(NonNull::from(&mut defaults).cast());
        (defaults.assume_init(), Dav1dLogger::new(None, None))
    };
    Dav1dSettings {
        // With room for only one frame, rav1d 1.1 aborts the program on damaged data.
        n_threads: 2,
        max_frame_delay: 2,
        all_layers: 0,
        frame_size_limit: max_pixels.try_into().unwrap_or(u32::MAX),
        logger,
        ..defaults
    }
}

fn at<T>(value: &mut T) -> Option<NonNull<T>> {
    Some(value.into())
}
