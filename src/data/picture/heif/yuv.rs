//! Turns a frame's luma and chroma into red, green and blue, by ITU-T H.273.

use super::av1::Frame;
use crate::data::colour::cicp::Cicp;
use crate::data::picture::Flaw;

const IDENTITY: u16 = 0;
const YCGCO: u16 = 8;

/// How a frame's samples stand for colours.
#[derive(Clone, Copy)]
pub struct Coding {
    pub space: Cicp,
    pub matrix: u16,
    pub is_full_range: bool,
}

impl Coding {
    /// The shares of red and of blue in luma.
    fn shares(self) -> Result<(f32, f32), Flaw> {
        match (self.matrix, self.space.primaries) {
            (1, _) | (12, 1 | 2) => Ok((0.2126, 0.0722)),
            (2 | 5 | 6, _) | (12, 5 | 6) => Ok((0.299, 0.114)),
            (4, _) => Ok((0.30, 0.11)),
            (7, _) => Ok((0.212, 0.087)),
            (9, _) | (12, 9) => Ok((0.2627, 0.0593)),
            (12, 12) => Ok((0.229, 0.0793)),
            (matrix, _) => Err(format!(
                "is an AVIF with colour matrix {matrix}, which lorakiln cannot read; save it as PNG"
            )),
        }
    }
}

/// Row `y`, with signals from 0 to 1.
pub fn rgb_row(frame: &Frame, coding: Coding, y: usize) -> Result<Vec<[f32; 3]>, Flaw> {
    let plane = |plane| luma_row(frame, coding.is_full_range, plane, y);
    let luma = plane(0);
    let Some(shifts) = frame.chroma_shifts() else {
        return Ok(luma.into_iter().map(|grey| [grey; 3]).collect());
    };
    let is_rgb = coding.matrix == IDENTITY && shifts == [0, 0];
    let [u, v] = [1, 2].map(|index| match is_rgb {
        true => plane(index),
        false => chroma_row(frame, coding.is_full_range, shifts, index, y),
    });
    let pixels = luma.into_iter().zip(u).zip(v);
    Ok(match coding.matrix {
        IDENTITY if is_rgb => pixels.map(|((green, blue), red)| [red, green, blue]).collect(),
        YCGCO => pixels.map(|((y, cg), co)| [y - cg + co, y + cg, y - cg - co]).collect(),
        _ => {
            let (red, blue) = coding.shares()?;
            let to_rgb = |((y, cb), cr): ((f32, f32), f32)| {
                let (r, b) = (y + (2.0 - 2.0 * red) * cr, y + (2.0 - 2.0 * blue) * cb);
                [r, (y - red * r - blue * b) / (1.0 - red - blue), b]
            };
            pixels.map(to_rgb).collect()
        }
    })
}

/// Row `y` of a plane of full size, from 0 to 1.
pub fn luma_row(frame: &Frame, is_full_range: bool, plane: usize, y: usize) -> Vec<f32> {
    let unit = (1 << (frame.bits() - 8)) as f32;
    let (black, range) =
        if is_full_range { (0.0, 256.0 * unit - 1.0) } else { (16.0 * unit, 219.0 * unit) };
    frame.row(plane, y).into_iter().map(|sample| (sample - black) / range).collect()
}

/// The chroma of each pixel in row `y`, from −0.5 to 0.5. Subsampled chroma is interpolated.
fn chroma_row(
    frame: &Frame,
    is_full_range: bool,
    [x_shift, y_shift]: [usize; 2],
    plane: usize,
    y: usize,
) -> Vec<f32> {
    // The nearest sample and the next nearest, which are the same if there is no subsampling.
    let neighbours = |at: usize, shift: usize, len: usize| {
        let next = if at % 2 == 1 { at + shift } else { at.saturating_sub(shift) };
        (at >> shift, next.min(len - 1) >> shift)
    };
    let blend = |near: f32, next: f32| 0.75 * near + 0.25 * next;
    let unit = (1 << (frame.bits() - 8)) as f32;
    let range = if is_full_range { 256.0 * unit - 1.0 } else { 224.0 * unit };

    let (near, next) = neighbours(y, y_shift, frame.height());
    let pairs = frame.row(plane, near).into_iter().zip(frame.row(plane, next));
    let row = Vec::from_iter(pairs.map(|(near, next)| (blend(near, next) - 128.0 * unit) / range));
    let columns = (0..frame.width()).map(|x| neighbours(x, x_shift, frame.width()));
    columns.map(|(near, next)| blend(row[near], row[next])).collect()
}
