//! The memory that loading a picture takes, worked out from its header.

use image::ColorType;
use image::metadata::Orientation;

use crate::models::Size;

/// Rows that decoders work on, and tables for a colour profile: for each pixel of a side, and once.
const ROW_BYTES: u64 = 512;
const TABLE_BYTES: u64 = 2 << 20;

/// What a picture's header tells.
pub struct Header {
    /// Once it is upright.
    pub size: Size,
    pub file_bytes: u64,
    pub colour: ColorType,
    pub is_rotated: bool,
    pub has_profile: bool,
    /// What the decoder holds beside the file and the pixels that it gives.
    pub scratch_bytes: u64,
    /// Whether the first release could not open it.
    pub is_new: bool,
    /// Whether the first release may have given it other colours, and cached what it made of those.
    pub is_recoloured: bool,
}

impl Header {
    /// Of a picture that is stored with this width and height.
    pub fn new(width: u32, height: u32, colour: ColorType, orientation: Orientation) -> Self {
        let is_rotated = matches!(
            orientation,
            Orientation::Rotate90
                | Orientation::Rotate270
                | Orientation::Rotate90FlipH
                | Orientation::Rotate270FlipH
        );
        let size = if is_rotated { [width, height] } else { [height, width] };
        Self {
            size: size.map(|side| side as usize),
            file_bytes: 0,
            colour,
            is_rotated,
            has_profile: false,
            scratch_bytes: 0,
            is_new: false,
            is_recoloured: false,
        }
    }

    pub fn pixels(&self) -> u64 {
        self.size[0] as u64 * self.size[1] as u64
    }

    /// What stays of a decoded picture beside its colours.
    pub fn alpha_bytes(&self) -> u64 {
        u64::from(self.colour.has_alpha()) * self.pixels()
    }

    /// The most that `picture::read` and `picture::decode` hold.
    pub fn decoding_bytes(&self) -> u64 {
        let decoded = u64::from(self.colour.bytes_per_pixel()) * self.pixels();
        let rotated = if self.is_rotated { decoded } else { 0 };
        let copies = u64::from(self.colour != ColorType::Rgb8) + u64::from(self.has_profile);
        let converted = self.alpha_bytes() + copies * 3 * self.pixels();
        let rows = ROW_BYTES * self.size[0].max(self.size[1]) as u64;
        let tables = u64::from(self.has_profile) * TABLE_BYTES;
        self.file_bytes + decoded + self.scratch_bytes.max(rotated).max(converted) + rows + tables
    }

    /// The most that is held until `picture::fit` has cut a `bucket` from it, once it is `scaled`.
    pub fn fitting_bytes(&self, scaled: Size, bucket: Size) -> u64 {
        // The filter scales the columns first, into four floats for each pixel.
        let columns = (bucket[1] as u64 * self.size[1] as u64).div_ceil(scaled[1].max(1) as u64);
        let filtered = if scaled == self.size { 0 } else { 16 * columns * bucket[0] as u64 };
        self.decoding_bytes().max(3 * self.pixels() + self.alpha_bytes() + filtered)
    }

    /// The same for a mask, whose red channel is copied out first.
    pub fn mask_bytes(&self, scaled: Size, bucket: Size) -> u64 {
        self.fitting_bytes(scaled, bucket).max(4 * self.pixels())
    }

    /// The most that a depth map takes, which is as 16 bits and as metres.
    pub fn depth_bytes(&self) -> u64 {
        self.decoding_bytes().max(self.file_bytes + 6 * self.pixels())
    }
}
