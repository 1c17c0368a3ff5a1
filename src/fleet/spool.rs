//! Text that is needed later, kept out of memory: what hundreds of sites hold has no bound.

use std::{
    cell::RefCell,
    collections::HashMap,
    hash::{BuildHasher, RandomState},
    io::{self, Read, Seek, SeekFrom, Write},
};

use serde::{Serialize, de::DeserializeOwned};
use tempfile::SpooledTempFile;

/// A spool that grows past this size moves to a temporary file that has no name.
const IN_MEMORY: usize = 8 << 20;

pub struct Spool {
    file: RefCell<SpooledTempFile>,
    by_digest: RefCell<HashMap<u64, Stored>>,
    hasher: RandomState,
}

/// A value's place in the spool. Equal values are stored once, so two places are equal exactly when their values are.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub struct Stored {
    start: u64,
    length: usize,
}

impl Stored {
    pub fn length(self) -> usize {
        self.length
    }
}

impl Default for Spool {
    fn default() -> Self {
        Self { file: SpooledTempFile::new(IN_MEMORY).into(), by_digest: RefCell::default(), hasher: RandomState::new() }
    }
}

impl Spool {
    /// A hash with a new key in each run, so that printing it gives no secret away.
    pub fn digest(&self, text: &str) -> u64 {
        self.hasher.hash_one(text)
    }

    pub fn put(&self, value: &impl Serialize) -> io::Result<Stored> {
        let text = serde_json::to_string(value)?;
        let digest = self.digest(&text);
        if let Some(&stored) = self.by_digest.borrow().get(&digest) {
            return Ok(stored);
        }
        let mut file = self.file.borrow_mut();
        let stored = Stored { start: file.seek(SeekFrom::End(0))?, length: text.len() };
        file.write_all(text.as_bytes()).map_err(|error| {
            io::Error::other(format!("cannot write a temporary file: {error}; set TMPDIR to a folder with room"))
        })?;
        self.by_digest.borrow_mut().insert(digest, stored);
        Ok(stored)
    }

    pub fn get<T: DeserializeOwned>(&self, stored: Stored) -> io::Result<T> {
        let (mut file, mut bytes) = (self.file.borrow_mut(), vec![0; stored.length]);
        file.seek(SeekFrom::Start(stored.start))?;
        file.read_exact(&mut bytes)?;
        Ok(serde_json::from_slice(&bytes)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_stored_once_and_survive_the_move_to_a_file() {
        let (spool, large) = (Spool::default(), "x".repeat(IN_MEMORY));
        let stored = ["a", &large, "a", "b"].map(|text| spool.put(&text).unwrap());
        assert!(spool.file.borrow().is_rolled() && stored[0] == stored[2]);
        assert!(stored.map(|it| spool.get::<String>(it).unwrap()) == ["a", &large, "a", "b"]);
    }
}
