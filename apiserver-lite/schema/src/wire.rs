//! The protobuf wire format, without any schema.

use crate::DecodeError;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Wire<'a> {
    Varint(u64),
    Fixed64(u64),
    Fixed32,
    Bytes(&'a [u8]),
}

pub(crate) fn malformed(cause: impl std::fmt::Display) -> DecodeError {
    DecodeError(format!("malformed protobuf: {cause}"))
}

impl<'a> Wire<'a> {
    pub(crate) fn varint(self) -> Result<u64, DecodeError> {
        if let Self::Varint(number) = self { Ok(number) } else { Err(malformed("expected a varint")) }
    }

    pub(crate) fn bytes(self) -> Result<&'a [u8], DecodeError> {
        if let Self::Bytes(bytes) = self { Ok(bytes) } else { Err(malformed("expected a length-delimited field")) }
    }

    pub(crate) fn text(self) -> Result<String, DecodeError> {
        self.bytes().map(|bytes| String::from_utf8_lossy(bytes).into_owned())
    }

    /// Fields 1 to N of a small message.
    pub(crate) fn first_fields<const N: usize>(self) -> Result<[Option<Self>; N], DecodeError> {
        let (mut reader, mut fields) = (Reader(self.bytes()?), [None; N]);
        while let Some((number, value)) = reader.field()? {
            if let Some(slot) = fields.get_mut(number as usize - 1) {
                *slot = Some(value);
            }
        }
        Ok(fields)
    }
}

/// What is left of a message.
pub(crate) struct Reader<'a>(pub(crate) &'a [u8]);

impl<'a> Reader<'a> {
    /// The next field and its number, which is never zero.
    pub(crate) fn field(&mut self) -> Result<Option<(u32, Wire<'a>)>, DecodeError> {
        if self.0.is_empty() {
            return Ok(None);
        }
        let key = self.varint()?;
        let number = u32::try_from(key >> 3).ok().filter(|&number| number > 0);
        let value = match key & 7 {
            0 => Wire::Varint(self.varint()?),
            1 => Wire::Fixed64(self.take(8)?.iter().rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte))),
            2 => Wire::Bytes(self.varint().and_then(|length| self.take(length))?),
            5 => self.take(4).map(|_| Wire::Fixed32)?,
            other => return Err(malformed(format_args!("unknown wire type {other}"))),
        };
        Ok(Some((number.ok_or_else(|| malformed("a field number is out of range"))?, value)))
    }

    pub(crate) fn varint(&mut self) -> Result<u64, DecodeError> {
        let last =
            self.0.iter().take(10).position(|byte| byte & 0x80 == 0).ok_or_else(|| malformed("a varint has no end"))?;
        Ok(self.take(last as u64 + 1)?.iter().rev().fold(0, |number, byte| number << 7 | u64::from(byte & 0x7f)))
    }

    fn take(&mut self, length: u64) -> Result<&'a [u8], DecodeError> {
        let split = usize::try_from(length).ok().and_then(|length| self.0.split_at_checked(length));
        let (taken, rest) = split.ok_or_else(|| malformed("a field is cut short"))?;
        self.0 = rest;
        Ok(taken)
    }
}

/// A message being written.
#[derive(Default)]
pub(crate) struct Message(pub(crate) Vec<u8>);

impl Message {
    /// A message of one string, bytes or message field.
    pub(crate) fn of(number: u32, bytes: impl AsRef<[u8]>) -> Self {
        Self::default().with(number, bytes)
    }

    pub(crate) fn with(mut self, number: u32, bytes: impl AsRef<[u8]>) -> Self {
        self.push_varint(u64::from(number) << 3 | 2);
        self.push_varint(bytes.as_ref().len() as u64);
        self.0.extend_from_slice(bytes.as_ref());
        self
    }

    #[cfg(test)]
    pub(crate) fn with_varint(mut self, number: u32, value: i64) -> Self {
        self.push_varint(u64::from(number) << 3);
        self.push_varint(value as u64);
        self
    }

    fn push_varint(&mut self, mut number: u64) {
        while number >= 0x80 {
            self.0.push(number as u8 | 0x80);
            number >>= 7;
        }
        self.0.push(number as u8);
    }
}

impl AsRef<[u8]> for Message {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}
