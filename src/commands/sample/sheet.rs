//! Sets pictures out in labelled rows and columns.

use std::convert::Infallible;
use std::path::PathBuf;

use embedded_graphics::mono_font::iso_8859_1::{FONT_6X13, FONT_10X20};
use embedded_graphics::mono_font::{MonoFont, MonoTextStyle};
use embedded_graphics::pixelcolor::BinaryColor;
use embedded_graphics::prelude::{DrawTarget, Drawable, OriginDimensions, Pixel, Point, Size};
use embedded_graphics::text::{Baseline, Text};
use image::{Rgb, RgbImage, imageops};

use crate::data::picture;
use crate::error::{Error, Result};
use crate::event::Event;

/// The most pixels of all its pictures together.
const MAX_AREA: u64 = 64_000_000;
/// In characters: the least room for a column's label, and the most for a row's.
const LABEL_WIDTHS: [u32; 2] = [14, 24];
const MAX_LINES: usize = 3;

pub struct Sheet {
    pub title: String,
    /// Of the blocks, which lie one above another, of each block's rows, and of the columns.
    pub labels: [Vec<String>; 3],
    /// Each picture's file, after its place among those.
    pub cells: Vec<([usize; 3], PathBuf)>,
}

/// A font, with each of its pixels as a square of this side.
#[derive(Clone, Copy)]
struct Lettering {
    font: &'static MonoFont<'static>,
    scale: u32,
}

/// Where letters are drawn: a picture, from a corner on.
struct Pen<'a> {
    picture: &'a mut RgbImage,
    corner: [u32; 2],
    scale: u32,
}

pub fn compose(sheet: &Sheet, report: &dyn Fn(Event)) -> Result<RgbImage> {
    let unreadable = |path: &PathBuf, flaw: String| Error::file(path, flaw, "draw the grid again");
    let mut largest = [0, 0];
    for (_, path) in &sheet.cells {
        let (width, height) = image::image_dimensions(path)
            .map_err(|error| unreadable(path, format!("cannot be read: {error}")))?;
        largest = [largest[0].max(width), largest[1].max(height)];
    }
    let count: usize = sheet.labels.iter().map(Vec::len).product();
    let area = count as u64 * u64::from(largest[0]) * u64::from(largest[1]);
    let shrink = (area as f64 / MAX_AREA as f64).sqrt().ceil().max(1.0) as u32;
    if shrink > 1 {
        report(Event::notice(format!(
            "the sheet has its cells at 1/{shrink} of their size; their own files are whole"
        )));
    }

    let (mut page, corner) = lettered(sheet, largest.map(|side| side / shrink));
    for (place, path) in &sheet.cells {
        let mut cell = picture::open(path).map_err(|flaw| unreadable(path, flaw))?;
        if shrink > 1 {
            cell = imageops::thumbnail(&cell, cell.width() / shrink, cell.height() / shrink);
        }
        let [x, y] = corner(*place);
        imageops::replace(&mut page, &cell, x.into(), y.into());
    }
    Ok(page)
}

/// The sheet with only its labels, for cells of this size, and the corner of the cell at each place.
fn lettered(
    sheet: &Sheet,
    [width, height]: [u32; 2],
) -> (RgbImage, impl Fn([usize; 3]) -> [u32; 2] + use<>) {
    let [blocks, rows, columns] = &sheet.labels;
    let lettering = Lettering::beside(width);
    let [letter, line] = lettering.letter();
    let gap = letter;
    let width = width.max(LABEL_WIDTHS[0] * letter);
    let longest_row = rows.iter().map(|label| label.chars().count()).max().unwrap_or(0);
    let margin = longest_row.min(LABEL_WIDTHS[1] as usize) as u32 * letter;
    let left = gap + margin + gap.min(margin);
    let page_width = left + columns.len() as u32 * (width + gap);
    let across = page_width - 2 * gap;

    let tallest = |labels: &[String], width: u32| {
        line * labels
            .iter()
            .map(|label| lettering.wrap(label, width, MAX_LINES).len())
            .max()
            .unwrap_or(0) as u32
    };
    let top = gap + tallest(std::slice::from_ref(&sheet.title), across);
    let heading = gap + tallest(blocks, across);
    let header = heading + tallest(columns, width);
    let block_height = header + rows.len() as u32 * (height + gap);
    let corner = move |place: [usize; 3]| {
        let [block, row, column] = place.map(|index| index as u32);
        [left + column * (width + gap), top + block * block_height + header + row * (height + gap)]
    };

    let mut page =
        RgbImage::from_pixel(page_width, top + blocks.len() as u32 * block_height, Rgb([255; 3]));
    lettering.write(&mut page, &sheet.title, [gap, gap], across, MAX_LINES);
    for (block, label) in blocks.iter().enumerate() {
        let start = top + block as u32 * block_height;
        lettering.write(&mut page, label, [gap, start + gap], across, MAX_LINES);
        for (column, label) in columns.iter().enumerate() {
            lettering.write(
                &mut page,
                label,
                [corner([block, 0, column])[0], start + heading],
                width,
                MAX_LINES,
            );
        }
        for (row, label) in rows.iter().enumerate() {
            lettering.write(
                &mut page,
                label,
                [gap, corner([block, row, 0])[1]],
                margin,
                (height / line).max(1) as usize,
            );
        }
    }
    (page, corner)
}

impl Lettering {
    /// One that can be read beside pictures of this width.
    fn beside(width: u32) -> Self {
        Self {
            font: if width < 256 { &FONT_6X13 } else { &FONT_10X20 },
            scale: (width / 384).max(1),
        }
    }

    /// The width and the height of a letter.
    fn letter(self) -> [u32; 2] {
        let Size { width, height } = self.font.character_size;
        [width, height].map(|side| side * self.scale)
    }

    /// A text's lines within `width` pixels. The last ends in dots if there is more.
    fn wrap(self, text: &str, width: u32, max_lines: usize) -> Vec<String> {
        let room = (width / self.letter()[0]).max(1) as usize;
        let mut lines = Vec::<Vec<char>>::new();
        for word in text.split_whitespace() {
            let word = Vec::from_iter(word.chars());
            match lines.last_mut().filter(|line| line.len() + 1 + word.len() <= room) {
                Some(line) => line.extend([' '].into_iter().chain(word)),
                None => lines.extend(word.chunks(room).map(Vec::from)),
            }
        }
        if lines.len() > max_lines {
            lines.truncate(max_lines);
            lines[max_lines - 1].truncate(room.saturating_sub(3));
            lines[max_lines - 1].extend(['.'; 3]);
        }
        lines.into_iter().map(String::from_iter).collect()
    }

    fn write(
        self,
        picture: &mut RgbImage,
        text: &str,
        corner: [u32; 2],
        width: u32,
        max_lines: usize,
    ) {
        let lines = self.wrap(text, width, max_lines).join("\n");
        let style = MonoTextStyle::new(self.font, BinaryColor::On);
        let mut pen = Pen { picture, corner, scale: self.scale };
        let Ok(_) = Text::with_baseline(&lines, Point::zero(), style, Baseline::Top).draw(&mut pen);
    }
}

impl OriginDimensions for Pen<'_> {
    fn size(&self) -> Size {
        Size::new(self.picture.width(), self.picture.height())
    }
}

impl DrawTarget for Pen<'_> {
    type Color = BinaryColor;
    type Error = Infallible;

    fn draw_iter<I: IntoIterator<Item = Pixel<BinaryColor>>>(
        &mut self,
        pixels: I,
    ) -> Result<(), Infallible> {
        let dot = RgbImage::new(self.scale, self.scale);
        for Pixel(Point { x, y }, _) in pixels {
            let at = |corner: u32, offset: i32| {
                i64::from(corner) + i64::from(offset) * i64::from(self.scale)
            };
            imageops::replace(self.picture, &dot, at(self.corner[0], x), at(self.corner[1], y));
        }
        Ok(())
    }
}
