//! JPEG XL, which `jxl-oxide` decodes.

use std::io::Read;

use image::metadata::Orientation;
use jxl_oxide::{AllocTracker, EnumColourEncoding, InitializeResult, JxlImage, RenderingIntent};

use super::{Flaw, Stored, check_size, colour_type, cut_short, damaged, from_samples, unreadable};
use crate::data::colour::cicp::{Cicp, Converter};
use crate::data::colour::{self, cmyk};
use crate::data::footprint::Header;

/// Whether it is a bare codestream, or one in a container.
pub fn is_start(bytes: &[u8]) -> bool {
    bytes.starts_with(b"\xFF\x0A") || bytes.starts_with(b"\0\0\0\x0CJXL \r\n\x87\n")
}

pub fn header(file: impl Read, file_bytes: u64) -> Result<Header, Flaw> {
    let image = read_header(file)?;
    let format = image.pixel_format();
    let colour = colour_type(format.channels() - usize::from(format.has_black()));
    let mut header = Header::new(image.width(), image.height(), colour, Orientation::NoTransforms);
    header.has_profile = image.original_icc().is_some();
    header.scratch_bytes = file_bytes + working_bytes(&image);
    header.is_new = true;
    Ok(header)
}

/// The decoder turns the picture upright itself.
pub fn decode(bytes: &[u8]) -> Result<Stored, Flaw> {
    // Layers have sizes of their own, which the limit on the picture's does not bound.
    let most = 4 * working_bytes(&read_header(bytes)?) as usize + 2 * bytes.len();
    let builder = JxlImage::builder().alloc_tracker(AllocTracker::with_limit(most));
    let mut image = builder.read(bytes).map_err(damaged)?;
    if image.num_loaded_keyframes() == 0 {
        return Err(cut_short());
    }
    let (space, mut profile) = choose_colours(&mut image);
    let render = image.render_frame(0).map_err(damaged)?;
    let mut stream = render.stream();
    let format = image.pixel_format();
    let (width, height, channels) = (stream.width(), stream.height(), stream.channels() as usize);
    if channels != format.channels() {
        return Err(damaged("it lacks a channel"));
    }

    let converter = Converter::new(space);
    let mut row = vec![0.0; width as usize * channels];
    let mut samples = Vec::with_capacity(row.len() * height as usize);
    for _ in 0..height {
        stream.write_to_buffer::<f32>(&mut row);
        for pixel in row.chunks_exact(channels) {
            let colours = if format.is_grayscale() { 1 } else { 3 };
            let signals = [0, 1, 2].map(|channel| pixel[channel % colours]);
            samples.extend(&converter.to_srgb(signals)[..colours]);
            samples.extend(pixel[colours..].iter().copied().map(colour::level));
        }
    }

    let extras = &image.image_header().metadata.ec_info;
    if extras.iter().find_map(|extra| extra.alpha_associated()) == Some(true) {
        colour::divide_by_alpha(&mut samples, channels);
    }
    if format.has_black() {
        // No ink is stored as the highest value.
        let inks = samples.chunks_exact_mut(channels).flat_map(|pixel| &mut pixel[..4]);
        inks.for_each(|ink| *ink = 255 - *ink);
        cmyk::convert(&mut samples, format.has_alpha(), profile.take().as_deref());
    }
    let picture = from_samples(width, height, samples);
    Ok(Stored { picture, orientation: Orientation::NoTransforms, profile })
}

/// The colour space and the profile of what the decoder is to render.
fn choose_colours(image: &mut JxlImage) -> (Cicp, Option<Vec<u8>>) {
    let named = image.rendered_cicp().map(|[primaries, transfer, ..]| Cicp {
        // It gives every kind of P3 the cinema's number.
        primaries: if primaries == 11 { 12 } else { primaries.into() },
        transfer: transfer.into(),
    });
    if let Some(space) = named.filter(|space| space.is_hdr()) {
        return (space, None);
    }
    let is_lossy = image.image_header().metadata.xyb_encoded;
    if let Some(profile) = image.original_icc().filter(|_| !is_lossy) {
        return (Cicp::SRGB, Some(profile.into()));
    }
    image.request_color_encoding(match image.pixel_format().is_grayscale() {
        true => EnumColourEncoding::gray_srgb(RenderingIntent::Relative),
        false => EnumColourEncoding::srgb(RenderingIntent::Relative),
    });
    (Cicp::SRGB, None)
}

fn read_header(mut file: impl Read) -> Result<JxlImage, Flaw> {
    let mut unready = JxlImage::builder().build_uninit();
    let mut unused = Vec::new();
    // Each try parses from the start, so each is given as much again.
    let mut step = 256;
    loop {
        if file.by_ref().take(step).read_to_end(&mut unused).map_err(unreadable)? == 0 {
            return Err(cut_short());
        }
        step *= 2;
        let used = unready.feed_bytes(&unused).map_err(damaged)?;
        unused.drain(..used);
        match unready.try_init().map_err(damaged)? {
            InitializeResult::NeedMoreData(same) => unready = same,
            InitializeResult::Initialized(image) => {
                return check_size(image.width(), image.height()).map(|()| image);
            }
        }
    }
}

/// What the decoder holds for a picture of one layer: its planes of floats, and its tables.
fn working_bytes(image: &JxlImage) -> u64 {
    let planes = 3 + image.image_header().metadata.ec_info.len() as u64;
    let pixels = u64::from(image.width()) * u64::from(image.height());
    12 * planes * pixels + (8 << 20)
}
