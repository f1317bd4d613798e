use crate::model::{Error, Result, bail, error};

/// Reads untrusted bytes: running off the end is an error, never a panic.
pub struct Cursor<'a> {
    pub rest: &'a [u8],
}

impl<'a> Cursor<'a> {
    pub fn new(rest: &'a [u8]) -> Self {
        Self { rest }
    }

    #[inline]
    pub fn take(&mut self, length: usize) -> Result<&'a [u8]> {
        let Some((taken, rest)) = self.rest.split_at_checked(length) else { return Err(self.ends_before(length)) };
        self.rest = rest;
        Ok(taken)
    }

    #[cold]
    fn ends_before(&self, length: usize) -> Error {
        error!(InvalidRecord, "the data ends early: {length} bytes are announced but {} remain", self.rest.len())
    }

    #[inline]
    pub fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        Ok(self.take(N)?.try_into().expect("N bytes were taken"))
    }

    pub fn u32(&mut self) -> Result<u32> {
        self.array().map(u32::from_le_bytes)
    }

    pub fn u64(&mut self) -> Result<u64> {
        self.array().map(u64::from_le_bytes)
    }

    /// Only the shortest spelling is accepted, so that equal keys have equal bytes.
    #[inline]
    pub fn varint(&mut self) -> Result<u64> {
        let mut value = 0;
        for (index, &byte) in self.rest.iter().enumerate().take(10) {
            value |= u64::from(byte & 0x7f) << (7 * index);
            if byte < 0x80 {
                if (byte == 0 && index > 0) || (index == 9 && byte > 1) {
                    break;
                }
                self.rest = &self.rest[index + 1..];
                return Ok(value);
            }
        }
        bail!(InvalidRecord, "a variable-length integer is malformed")
    }

    #[inline]
    pub fn varint32(&mut self) -> Result<u32> {
        match u32::try_from(self.varint()?) {
            Ok(value) => Ok(value),
            Err(_) => bail!(InvalidRecord, "a 32-bit integer is out of range"),
        }
    }

    /// Bytes that follow their varint length.
    #[inline(always)]
    pub fn prefixed(&mut self) -> Result<&'a [u8]> {
        if let [length @ ..0x80, rest @ ..] = self.rest {
            self.rest = rest;
            return self.take(usize::from(*length));
        }
        self.long_prefixed()
    }

    fn long_prefixed(&mut self) -> Result<&'a [u8]> {
        let length = self.varint32()?;
        self.take(length as usize)
    }

    pub fn finish(self) -> Result<()> {
        if !self.rest.is_empty() {
            bail!(InvalidRecord, "{} unexpected bytes follow the data", self.rest.len());
        }
        Ok(())
    }
}

#[inline]
pub fn put_varint(out: &mut Vec<u8>, mut value: u64) {
    while value >= 0x80 {
        out.push(value as u8 | 0x80);
        value >>= 7;
    }
    out.push(value as u8);
}

#[inline]
pub fn put_prefixed(out: &mut Vec<u8>, bytes: &[u8]) {
    put_varint(out, bytes.len() as u64);
    out.extend_from_slice(bytes);
}
