//! Downloads one file's bytes. What has arrived is kept, for the next attempt or the next run.

use std::cell::Cell;
use std::fs::{File, TryLockError};
use std::io::{self, Read, Seek, Write};
use std::path::Path;

use sha2::{Digest, Sha256};

use super::client::{Client, Remote, Response, header};
use super::retry::{self, Failure};
use crate::error::{Error, Result};
use crate::event::{Event, Unit};
use crate::{cancel, files, system};

const BUFFER_BYTES: usize = 1 << 20;

/// The start of a file.
struct Partial<'a> {
    path: &'a Path,
    file: File,
    len: u64,
    hasher: Sha256,
}

/// Fetches the file `name` of `commit` to `blob`.
pub fn download(client: &Client, commit: &str, name: &str, remote: &Remote, blob: &Path) -> Result {
    let path = blob.with_extension("incomplete");
    let mut partial = Partial::lock(&path, name, client.report)?;
    if blob.exists() {
        return Ok(());
    }
    partial.read_earlier_bytes()?;
    if let Some(size) = remote.size {
        let left = size.saturating_sub(partial.len);
        let remedy = "set HF_HOME to a folder on another disk";
        files::check_disk_space(files::folder(blob), left, &format!("`{name}`"), remedy)?;
    }

    // What an earlier run left may itself be damaged, so that earns one fresh start.
    let mut may_start_again = partial.len > 0;
    let mut furthest = partial.len;
    let progressed = Cell::new(false);
    loop {
        client.retrying(&progressed, || {
            let result = partial.fetch_rest(client, commit, name, remote.size);
            progressed.set(partial.len > furthest);
            furthest = furthest.max(partial.len);
            result
        })?;
        if partial.is(remote) {
            return system::rename(&path, blob).map_err(|error| Error::writing(blob, error));
        }
        partial.clear()?;
        furthest = 0;
        if !std::mem::take(&mut may_start_again) {
            return Err(Error::input(
                format!("`{name}` of `{}` arrived damaged", client.repository.id),
                "run the command again",
            ));
        }
    }
}

impl<'a> Partial<'a> {
    /// Waits for any other process that is fetching the same file.
    fn lock(path: &'a Path, name: &str, report: &dyn Fn(Event)) -> Result<Self> {
        super::create_parent(path)?;
        files::check_plain(path)?;
        let file = File::options().create(true).truncate(false).read(true).write(true).open(path);
        let file = file.map_err(|error| Error::writing(path, error))?;
        let mut notice = Some(format!("waiting for another process, which is fetching `{name}`"));
        loop {
            match file.try_lock() {
                Ok(()) => return Ok(Self { path, file, len: 0, hasher: Sha256::new() }),
                Err(TryLockError::Error(error)) => return Err(Error::writing(path, error)),
                Err(TryLockError::WouldBlock) => {
                    notice.take().map(Event::notice).into_iter().for_each(report);
                    retry::sleep(retry::TICK)?;
                }
            }
        }
    }

    fn read_earlier_bytes(&mut self) -> Result {
        let mut buffer = vec![0; BUFFER_BYTES];
        loop {
            cancel::check()?;
            match self.file.read(&mut buffer).map_err(|error| Error::reading(self.path, &error))? {
                0 => return Ok(()),
                count => self.count(&buffer[..count]),
            }
        }
    }

    /// One attempt to get all that is missing.
    fn fetch_rest(
        &mut self,
        client: &Client,
        commit: &str,
        name: &str,
        size: Option<u64>,
    ) -> Result<(), Failure> {
        if size.is_some_and(|size| self.len >= size) {
            return Ok(());
        }
        let response = client.get(commit, name, self.len)?;
        match response.status().as_u16() {
            200 => self.clear()?,
            206 if first_byte(&response).is_none_or(|first| first == self.len) => {}
            206 => {
                self.clear()?;
                return Err(Failure::transient("the answer is another part of the file"));
            }
            // Nothing was left to fetch.
            416 => return Ok(()),
            _ => return Err(client.refused(&response).into()),
        }

        let size =
            size.or(response.body().content_length().map(|left| self.len.saturating_add(left)));
        let mut body = response.into_body().into_reader();
        let mut buffer = vec![0; BUFFER_BYTES];
        // More bytes than the file has are damage, which need not be fetched to its end.
        while size.is_none_or(|size| self.len <= size) {
            cancel::check()?;
            let count = match body.read(&mut buffer) {
                Ok(0) if size.is_some_and(|size| self.len < size) => {
                    return Err(Failure::transient("the connection ended early"));
                }
                Ok(0) => break,
                Ok(count) => count,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                Err(error) => return Err(client.broken(error.into())),
            };
            self.file
                .write_all(&buffer[..count])
                .map_err(|error| Error::writing(self.path, error))?;
            self.count(&buffer[..count]);
            (client.report)(Event::Progress {
                task: format!("fetching {name}"),
                done: self.len,
                total: size.unwrap_or(0).max(self.len),
                unit: Unit::Bytes,
            });
        }
        Ok(())
    }

    fn count(&mut self, bytes: &[u8]) {
        self.hasher.update(bytes);
        self.len += bytes.len() as u64;
    }

    fn clear(&mut self) -> Result {
        self.len = 0;
        self.hasher = Sha256::new();
        let cleared = self.file.set_len(0).and_then(|()| self.file.rewind());
        cleared.map_err(|error| Error::writing(self.path, error))
    }

    /// Whether it has the size and the hash that the hub gave, as far as it gave them.
    fn is(&self, Remote { etag, size, .. }: &Remote) -> bool {
        let is_hash = etag.len() == 64 && etag.chars().all(|c| c.is_ascii_hexdigit());
        let hash = format!("{:x}", self.hasher.clone().finalize());
        size.is_none_or(|size| size == self.len) && (!is_hash || hash.eq_ignore_ascii_case(etag))
    }
}

fn first_byte(response: &Response) -> Option<u64> {
    header(response, "content-range")?.strip_prefix("bytes ")?.split('-').next()?.parse().ok()
}
