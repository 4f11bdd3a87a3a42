//! A run's losses, rate and scores for TensorBoard: TFRecords of `tensorflow.Event` messages.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use crate::config::TrainConfig;
use crate::error::{Error, Result};
use crate::event::Event;
use crate::job::clock;

pub struct Log {
    path: PathBuf,
    file: File,
    /// Each worker scores the earlier steps again, and TensorBoard would draw a line back to them.
    first_unscored: usize,
}

impl Log {
    /// A new file in the folder of the run that `started` then, for the steps after `step`.
    pub fn open(root: &Path, config: &TrainConfig, started: u64, step: usize) -> Result<Self> {
        let name = config.out.file_stem().unwrap_or_default().to_string_lossy();
        let folder = root
            .join(format!("{}-{started}", config.saving.log_prefix.as_deref().unwrap_or(&name)));
        let path = folder.join(format!(
            "events.out.tfevents.{:.6}.lorakiln",
            clock::since_epoch().as_secs_f64()
        ));
        let file = fs::create_dir_all(&folder).and_then(|()| File::create(&path));
        let mut log = Self {
            file: file.map_err(|error| Error::writing(&path, error))?,
            path,
            first_unscored: step,
        };
        log.write(0, &field(3, b"brain.Event:2"))?;
        // A `SessionLog.START` makes TensorBoard forget the steps that a killed run had got beyond.
        log.write(if step == 0 { 0 } else { step + 1 }, &field(7, &[0x08, 1]))?;
        Ok(log)
    }

    pub fn add(&mut self, event: &Event) -> Result {
        let (step, scalars) = match *event {
            Event::Step { step, loss, learning_rate, .. } => {
                (step, vec![("loss/current", loss), ("lr", learning_rate)])
            }
            Event::HeldOut { step, loss } => (step, vec![("loss/held_out", loss)]),
            Event::Score { step, likeness, copying, .. } if step >= self.first_unscored => {
                self.first_unscored = step + 1;
                (step, vec![("score/likeness", likeness), ("score/copying", copying)])
            }
            _ => return Ok(()),
        };
        let value = |(tag, value): (&str, f32)| {
            field(1, &[&field(1, tag.as_bytes())[..], &[0x15], &value.to_le_bytes()].concat())
        };
        self.write(step, &field(5, &scalars.into_iter().flat_map(value).collect::<Vec<_>>()))
    }

    fn write(&mut self, step: usize, content: &[u8]) -> Result {
        let wall_time = clock::since_epoch().as_secs_f64().to_le_bytes();
        let event = [&[0x09][..], &wall_time, &[0x10], &varint(step), content].concat();
        let length = (event.len() as u64).to_le_bytes();
        let record = [&length[..], &checksum(&length), &event, &checksum(&event)].concat();
        self.file.write_all(&record).map_err(|error: io::Error| Error::writing(&self.path, error))
    }
}

/// A protobuf field that has a length.
fn field(number: u8, bytes: &[u8]) -> Vec<u8> {
    [&[number << 3 | 2][..], &varint(bytes.len()), bytes].concat()
}

fn varint(number: usize) -> Vec<u8> {
    if number < 128 {
        vec![number as u8]
    } else {
        [vec![number as u8 | 128], varint(number >> 7)].concat()
    }
}

fn checksum(bytes: &[u8]) -> [u8; 4] {
    crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xA282_EAD8).to_le_bytes()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The expected bytes are those of TensorBoard's own protobuf and record writer.
    #[test]
    fn a_record_is_as_tensorboard_writes_it() {
        let folder = tempfile::tempdir().unwrap();
        let mut log = Log::open(folder.path(), &TrainConfig::new("", "", "x"), 1, 0).unwrap();
        log.add(&Event::HeldOut { step: 300, loss: 0.5 }).unwrap();
        let bytes = fs::read(&log.path).unwrap();
        let (length, event) = bytes[bytes.len() - 52..bytes.len() - 4].split_at(12);
        assert_eq!(length, b"\x24\x00\x00\x00\x00\x00\x00\x00B\x2B\x80M");
        assert_eq!(
            &event[9..],
            b"\x10\xAC\x02\x2A\x16\x0A\x14\x0A\x0Dloss/held_out\x15\x00\x00\x00\x3F"
        );
    }
}
