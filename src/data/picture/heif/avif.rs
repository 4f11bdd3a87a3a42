//! Puts an AVIF's tiles and its alpha together.

use image::GrayImage;
use image::imageops::{self, FilterType};

use super::av1::Frame;
use super::boxes::Fields;
use super::container::{Container, Item};
use super::{Picture, wrong_size, yuv};
use crate::data::colour;
use crate::data::picture::Flaw;

/// Each pixel's red, green and blue, and any alpha.
pub fn decode(container: &Container, picture: &Picture, file: &[u8]) -> Result<Vec<u8>, Flaw> {
    let (width, height) = (picture.width as usize, picture.height as usize);
    let channels = picture.channels();
    let mut samples = vec![0; width * height * channels];
    let mut converter = None;
    for_each_tile(container, picture.item, file, |frame, tile| {
        let coding = picture.coding.unwrap_or(frame.coding());
        let converter = converter.get_or_insert_with(|| picture.converter(Some(coding)));
        for y in 0..tile.height {
            let row = &mut samples[((tile.top + y) * width + tile.left) * channels..];
            let pixels = row.chunks_exact_mut(channels).take(tile.width);
            for (pixel, signals) in pixels.zip(yuv::rgb_row(frame, coding, y)?) {
                pixel[..3].copy_from_slice(&converter.to_srgb(signals));
            }
        }
        Ok(())
    })?;

    if let Some(item) = picture.alpha {
        let mut alpha = decode_alpha(container, item, file)?;
        if alpha.dimensions() != (picture.width, picture.height) {
            alpha = imageops::resize(&alpha, picture.width, picture.height, FilterType::Triangle);
        }
        samples.chunks_exact_mut(4).zip(alpha.iter()).for_each(|(pixel, alpha)| pixel[3] = *alpha);
    }
    Ok(samples)
}

fn decode_alpha(container: &Container, item: &Item, file: &[u8]) -> Result<GrayImage, Flaw> {
    let (width, height) = item.size()?;
    let mut alpha = GrayImage::new(width, height);
    for_each_tile(container, item, file, |frame, tile| {
        for y in 0..tile.height {
            let row = &mut (*alpha)[(tile.top + y) * width as usize + tile.left..][..tile.width];
            let values = yuv::luma_row(frame, frame.coding().is_full_range, 0, y);
            row.iter_mut().zip(values).for_each(|(level, value)| *level = colour::level(value));
        }
        Ok(())
    })?;
    Ok(alpha)
}

/// The part of a picture that one frame covers.
struct Tile {
    left: usize,
    top: usize,
    width: usize,
    height: usize,
}

fn for_each_tile(
    container: &Container,
    item: &Item,
    file: &[u8],
    mut visit: impl FnMut(&Frame, Tile) -> Result<(), Flaw>,
) -> Result<(), Flaw> {
    let tiles = container.tiles(item)?;
    let [(width, height), (tile_width, tile_height)] =
        [item.size()?, tiles[0].size()?].map(|(width, height)| (width as usize, height as usize));
    let (mut rows, mut columns) = (1, 1);
    if &item.kind == b"grid" {
        let data = item.data(file)?;
        let mut grid = Fields { rest: &data, position: 0 };
        let _version_and_flags = grid.number(2)?;
        (rows, columns) = (grid.number(1)? as usize + 1, grid.number(1)? as usize + 1);
    }
    let needed = (height.div_ceil(tile_height), width.div_ceil(tile_width));
    if (rows, columns) != needed || tiles.len() != rows * columns {
        return Err(wrong_size());
    }

    for (index, tile) in tiles.into_iter().enumerate() {
        let frame = Frame::decode(&tile.data(file)?, (tile_width + 64) * (tile_height + 64))?;
        if frame.width() < tile_width || frame.height() < tile_height {
            return Err(wrong_size());
        }
        let (left, top) = (index % columns * tile_width, index / columns * tile_height);
        let (width, height) = (tile_width.min(width - left), tile_height.min(height - top));
        visit(&frame, Tile { left, top, width, height })?;
    }
    Ok(())
}
