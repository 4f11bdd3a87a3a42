//! Makes thumbnails within a budget of memory, and none for a client that left while it waited.

use std::io::{self, Cursor, Read};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use image::imageops;
use oxhttp::model::Body;

use super::budget::{Budget, Share};
use crate::data::{Item, picture};
use crate::error::{Error, Result};
use crate::models::Size;

const THUMBNAIL_SIDE: usize = 320;

/// For the pictures that are being decoded, as each request has a thread of its own.
static DECODING: Budget = Budget::new(256 << 20);

/// For the files whose headers are being read.
static READING: Budget = Budget::new(32 << 20);

/// A JPEG's first marker, and that of a comment.
const START: [u8; 2] = [0xFF, 0xD8];
const COMMENT: [u8; 2] = [0xFF, 0xFE];
/// More than OxHTTP buffers, so that some of it reaches the socket.
const COMMENT_BYTES: u16 = 20 << 10;
/// The time for a closed socket to answer the first write with a reset.
const RESET_TIME: Duration = Duration::from_millis(25);

/// A small JPEG of the `bucket` that is cut from the picture once that is `scaled`. `crop` says
/// where, as [`Item::crop`] does.
pub fn body(path: PathBuf, scaled: Size, bucket: Size, crop: Option<[f32; 2]>) -> Result<Body> {
    // A JPEG's header is read with its whole file.
    let reading = READING.take(path.metadata().map_or(0, |file| file.len()));
    let bytes = picture::header(&path).map_err(|cause| unusable(&path, cause))?.decoding_bytes();
    drop(reading);
    match DECODING.try_take(bytes) {
        Some(_share) => make(&path, scaled, bucket, crop).map(Body::from),
        None => {
            let make = Box::new(move || make(&path, scaled, bucket, crop));
            Ok(Body::from_read(Waiting {
                bytes,
                share: None,
                make,
                parts: 0,
                part: Cursor::default(),
            }))
        }
    }
}

/// A thumbnail that has to wait for its memory. OxHTTP tells of a client that has left only by
/// dropping a body that it fails to send, so two comments are sent before the work begins.
struct Waiting {
    bytes: u64,
    share: Option<Share<'static>>,
    make: Box<dyn Fn() -> Result<Vec<u8>>>,
    /// How many parts have been begun, and the one that is being sent.
    parts: usize,
    part: Cursor<Vec<u8>>,
}

impl Read for Waiting {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let comment = || {
            [&COMMENT[..], &COMMENT_BYTES.to_be_bytes(), &[0; COMMENT_BYTES as usize - 2]].concat()
        };
        if self.part.position() == self.part.get_ref().len() as u64 {
            self.parts += 1;
            self.part = Cursor::new(match self.parts {
                1 => {
                    self.share = Some(DECODING.take(self.bytes));
                    [START.into(), comment()].concat()
                }
                2 => {
                    thread::sleep(RESET_TIME);
                    comment()
                }
                // A picture that proves damaged cuts the answer short, and the page asks again.
                3 => {
                    let _share = self.share.take();
                    (self.make)().map_err(io::Error::other)?.split_off(START.len())
                }
                _ => Vec::new(),
            });
        }
        self.part.read(buffer)
    }
}

fn unusable(path: &Path, cause: picture::Flaw) -> Error {
    Error::file(path, cause, "replace it, or the run will leave it out")
}

fn make(path: &Path, scaled: Size, bucket: Size, crop: Option<[f32; 2]>) -> Result<Vec<u8>> {
    let decoded = picture::read(path).and_then(|bytes| picture::decode(&bytes));
    let (colours, _) = decoded.map_err(|cause| unusable(path, cause))?;
    let longest = bucket[0].max(bucket[1]);
    let shrunk =
        |size: Size| size.map(|side| (side * THUMBNAIL_SIDE.min(longest) / longest).max(1));
    let item = Item { scaled: shrunk(scaled), bucket: shrunk(bucket), crop, ..Item::default() };
    // The trainer's filter is slow on a whole photo, so a plain one shrinks it first.
    let [height, width] = item.scaled.map(|side| side as u32);
    let is_large = colours.width() > width && colours.height() > height;
    let colours = if is_large { imageops::thumbnail(&colours, width, height) } else { colours };
    let fitted = picture::fit(&colours, item.scaled, item.bucket, item.fixed_crop().crop);
    Ok(picture::jpeg(&fitted))
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::net::{TcpListener, TcpStream};
    use std::sync::atomic::{AtomicUsize, Ordering};

    use image::RgbImage;

    use super::*;

    #[test]
    fn a_thumbnail_that_waited_is_made_only_for_a_client_that_is_still_there() {
        static MADE: AtomicUsize = AtomicUsize::new(0);
        let (asked, requests) = std::sync::mpsc::sync_channel(2);
        let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        let server = oxhttp::Server::new(move |_| {
            asked.send(()).unwrap();
            let make = Box::new(move || {
                MADE.fetch_add(1, Ordering::Relaxed);
                Ok(picture::jpeg(&RgbImage::new(5, 3)))
            });
            let waiting =
                Waiting { bytes: 1 << 30, share: None, make, parts: 0, part: Cursor::default() };
            oxhttp::model::Response::new(Body::from_read(waiting))
        });
        server.bind(address).spawn().unwrap();

        let all = DECODING.take(1 << 30);
        let mut leaving = TcpStream::connect(address).unwrap();
        leaving.write_all(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n").unwrap();
        requests.recv().unwrap();
        drop(leaving);
        drop(all);
        let agent = ureq::Agent::config_builder().proxy(None).build().new_agent();
        let jpeg = agent.get(format!("http://{address}")).call().unwrap().into_body().read_to_vec();
        assert_eq!(picture::decode(&jpeg.unwrap()).unwrap().0.dimensions(), (5, 3));
        drop(DECODING.take(1 << 30));
        assert_eq!(MADE.load(Ordering::Relaxed), 1);
    }
}
