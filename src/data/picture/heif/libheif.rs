//! The system's libheif, loaded when the first HEIC is met. HEVC's patents and libheif's licence
//! keep it out of the program itself.

use std::ffi::{CStr, OsString, c_char, c_int, c_void};
use std::sync::LazyLock;
use std::{env, ptr, slice};

use libloading::Library;

use super::boxes::Name;
use super::{Picture, wrong_size};
use crate::data::colour;
use crate::data::picture::{Flaw, damaged};

const VARIABLE: &str = "LORAKILN_LIBHEIF";

/// The library's usual names, and how to get it with its HEVC decoder.
const SYSTEM: (&[&str], &str) = if cfg!(windows) {
    (&["heif.dll", "libheif.dll"], "run `conda install -c conda-forge libheif`")
} else if cfg!(target_os = "macos") {
    (
        &[
            "libheif.1.dylib",
            "/opt/homebrew/lib/libheif.1.dylib",
            "/usr/local/lib/libheif.1.dylib",
            "/opt/local/lib/libheif.1.dylib",
        ],
        "run `brew install libheif`",
    )
} else {
    (
        &["libheif.so.1", "libheif.so"],
        "install libheif1 and libheif-plugin-libde265, or your system's like packages",
    )
};

// These are from `heif.h`.
const COMPRESSION_HEVC: c_int = 1;
const ERROR_UNSUPPORTED_FILE_TYPE: c_int = 3;
const ERROR_UNSUPPORTED_FEATURE: c_int = 4;
const ERROR_PLUGIN_LOADING: c_int = 11;
const COLORSPACE_RGB: c_int = 1;
const CHROMA_RGB: c_int = 10;
const CHROMA_RGBA: c_int = 11;
const CHROMA_RRGGBB_LE: c_int = 14;
const CHROMA_RRGGBBAA_LE: c_int = 15;
const CHANNEL_INTERLEAVED: c_int = 10;

#[repr(C)]
struct Status {
    code: c_int,
    subcode: c_int,
    message: *const c_char,
}

type Object = *mut c_void;
type Release = unsafe extern "C" fn(Object);
type Measure = unsafe extern "C" fn(Object, c_int) -> c_int;

pub struct Libheif {
    have_decoder: unsafe extern "C" fn(c_int) -> c_int,
    context_alloc: unsafe extern "C" fn() -> Object,
    context_free: Release,
    read: unsafe extern "C" fn(Object, *const u8, usize, *const c_void) -> Status,
    primary_handle: unsafe extern "C" fn(Object, *mut Object) -> Status,
    handle_release: Release,
    decode_image: unsafe extern "C" fn(Object, *mut Object, c_int, c_int, Object) -> Status,
    image_release: Release,
    width: Measure,
    height: Measure,
    bits: Measure,
    plane: unsafe extern "C" fn(Object, c_int, *mut c_int) -> *const u8,
    _library: Library,
}

impl Libheif {
    /// The library, if it is there to decode items of this kind.
    pub fn for_codec(kind: &Name) -> Result<&'static Self, Flaw> {
        static LOADED: LazyLock<Result<Libheif, String>> = LazyLock::new(Libheif::find);
        let format = if kind == b"hvc1" { "HEIC" } else { "HEIF" };
        let lacks = |what: &str| format!("is a {format} picture, and {what}, or save it as JPEG");
        let library = LOADED.as_ref().map_err(|cause| lacks(cause))?;
        // SAFETY: it takes any number.
        if kind == b"hvc1" && unsafe { (library.have_decoder)(COMPRESSION_HEVC) } == 0 {
            return Err(lacks(&format!("libheif has no HEVC decoder; {}", SYSTEM.1)));
        }
        Ok(library)
    }

    fn find() -> Result<Self, String> {
        if let Some(path) = env::var_os(VARIABLE).filter(|path| !path.is_empty()) {
            let remedy = "give the path of libheif's library";
            let failed = format!("`{}`, which {VARIABLE} names, does not load", path.display());
            return Self::load(path).map_err(|_| format!("{failed}; {remedy}"));
        }
        let loaded = SYSTEM.0.iter().find_map(|name| Self::load(name.into()).ok());
        loaded.ok_or_else(|| format!("libheif is not installed; {}", SYSTEM.1))
    }

    fn load(path: OsString) -> Result<Self, libloading::Error> {
        // SAFETY: libheif does nothing unsound as it loads, and these are `heif.h`'s signatures.
        unsafe {
            let library = open(path)?;
            // This loads its plugins. Versions before 1.13 have neither.
            if let Ok(init) = library.get::<unsafe extern "C" fn(Object) -> Status>("heif_init") {
                init(ptr::null_mut());
            }
            Ok(Self {
                have_decoder: *library.get("heif_have_decoder_for_format")?,
                context_alloc: *library.get("heif_context_alloc")?,
                context_free: *library.get("heif_context_free")?,
                read: *library.get("heif_context_read_from_memory_without_copy")?,
                primary_handle: *library.get("heif_context_get_primary_image_handle")?,
                handle_release: *library.get("heif_image_handle_release")?,
                decode_image: *library.get("heif_decode_image")?,
                image_release: *library.get("heif_image_release")?,
                width: *library.get("heif_image_get_width")?,
                height: *library.get("heif_image_get_height")?,
                bits: *library.get("heif_image_get_bits_per_pixel_range")?,
                plane: *library.get("heif_image_get_plane_readonly")?,
                _library: library,
            })
        }
    }

    /// Each pixel's red, green and blue, and any alpha.
    pub(super) fn decode(&self, file: &[u8], picture: &Picture) -> Result<Vec<u8>, Flaw> {
        let (chroma, sample_bytes) = match (picture.is_deep(), picture.alpha.is_some()) {
            (false, false) => (CHROMA_RGB, 1),
            (false, true) => (CHROMA_RGBA, 1),
            (true, false) => (CHROMA_RRGGBB_LE, 2),
            (true, true) => (CHROMA_RRGGBBAA_LE, 2),
        };
        let image = self.decode_primary(file, chroma)?;
        let mut stride = 0;
        // SAFETY: the image is alive, and a channel that it lacks gives −1 or a null pointer.
        let (start, [width, height, bits]) = unsafe {
            let measures = [self.width, self.height, self.bits];
            let start = (self.plane)(image.0, CHANNEL_INTERLEAVED, &mut stride);
            (start, measures.map(|measure| measure(image.0, CHANNEL_INTERLEAVED)))
        };
        let row_bytes = picture.width as usize * picture.channels() * sample_bytes;
        let covers = width >= picture.width as c_int && height >= picture.height as c_int;
        if start.is_null() || !covers || i64::from(stride) < row_bytes as i64 {
            return Err(wrong_size());
        }

        let converter = picture.converter(picture.coding);
        let white = ((1 << bits.clamp(8, 16)) - 1) as f32;
        let mut samples = Vec::with_capacity(row_bytes / sample_bytes * picture.height as usize);
        for y in 0..picture.height as usize {
            // SAFETY: the plane has this row, which is at least so long.
            let row = unsafe { slice::from_raw_parts(start.add(y * stride as usize), row_bytes) };
            for pixel in row.chunks_exact(picture.channels() * sample_bytes) {
                let signal = |channel: usize| match sample_bytes {
                    1 => f32::from(pixel[channel]) / white,
                    _ => f32::from(u16::from_le_bytes(pixel.as_chunks().0[channel])) / white,
                };
                samples.extend(converter.to_srgb([0, 1, 2].map(signal)));
                samples.extend(picture.alpha.map(|_| colour::level(signal(3))));
            }
        }
        Ok(samples)
    }

    fn decode_primary(&self, file: &[u8], chroma: c_int) -> Result<Owned, Flaw> {
        // SAFETY: each object is used only while it is owned. The image refers to no other, nor to
        // `file`, and a status is read before the object that holds its message is released.
        unsafe {
            let context = Owned((self.context_alloc)(), self.context_free);
            (self.read)(context.0, file.as_ptr(), file.len(), ptr::null()).check()?;
            let mut handle = Owned(ptr::null_mut(), self.handle_release);
            (self.primary_handle)(context.0, &mut handle.0).check()?;
            let mut image = Owned(ptr::null_mut(), self.image_release);
            (self.decode_image)(handle.0, &mut image.0, COLORSPACE_RGB, chroma, ptr::null_mut())
                .check()?;
            Ok(image)
        }
    }
}

/// Windows finds the decoders that lie beside a library only if it is told to look there.
#[cfg(windows)]
unsafe fn open(path: OsString) -> Result<Library, libloading::Error> {
    use libloading::os::windows::{self, LOAD_WITH_ALTERED_SEARCH_PATH};
    let is_absolute = std::path::Path::new(&path).is_absolute();
    let flags = if is_absolute { LOAD_WITH_ALTERED_SEARCH_PATH } else { 0 };
    // SAFETY: the caller's promise.
    unsafe { windows::Library::load_with_flags(&path, flags).map(Into::into) }
}

#[cfg(not(windows))]
unsafe fn open(path: OsString) -> Result<Library, libloading::Error> {
    // SAFETY: the caller's promise.
    unsafe { Library::new(&path) }
}

impl Status {
    /// # Safety
    /// The object that gave it must still be alive.
    unsafe fn check(self) -> Result<(), Flaw> {
        if self.code == 0 {
            return Ok(());
        }
        // SAFETY: libheif promises a message with every error.
        let message = unsafe { CStr::from_ptr(self.message) }.to_string_lossy();
        let message = message.split_whitespace().collect::<Vec<_>>().join(" ");
        Err(match self.code {
            ERROR_UNSUPPORTED_FILE_TYPE | ERROR_UNSUPPORTED_FEATURE | ERROR_PLUGIN_LOADING => {
                format!(
                    "is beyond this libheif ({message}); update it, or save the picture as JPEG"
                )
            }
            _ => damaged(message),
        })
    }
}

/// One of the library's objects, and the function that releases it.
struct Owned(Object, Release);

impl Drop for Owned {
    fn drop(&mut self) {
        if !self.0.is_null() {
            // SAFETY: nothing else releases it.
            unsafe { (self.1)(self.0) }
        }
    }
}
