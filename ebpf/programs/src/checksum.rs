//! The Internet checksum, and SCTP's CRC-32c.

use crate::layout::Address;

/// A ones' complement sum of words as they lie in the packet.
#[derive(Clone, Copy, Default)]
pub struct Sum(u64);

impl Sum {
    pub fn plus(self, word: u32) -> Self {
        Self(self.0 + u64::from(word))
    }

    pub fn plus_long(self, long: u64) -> Self {
        self.plus(long as u32).plus((long >> 32) as u32)
    }

    pub fn plus_address(self, address: &Address) -> Self {
        self.plus_long(address.head).plus_long(address.tail)
    }

    pub fn minus(self, other: Self) -> Self {
        self.plus((!other.folded()).into())
    }

    pub fn folded(self) -> u16 {
        let mut sum = (self.0 & 0xffff_ffff) + (self.0 >> 32);
        for _ in 0..3 {
            sum = (sum & 0xffff) + (sum >> 16);
        }
        sum as u16
    }

    pub fn checksum(self) -> u16 {
        !self.folded()
    }
}

/// What flipping the bits `flipped` in the first word of a message of `len` bytes flips in its CRC-32c.
///
/// A CRC is linear, so this is `flipped` times x to the power of the message's bits, and the payload need not be read.
#[inline(never)]
#[unsafe(no_mangle)]
pub extern "C" fn crc_change(flipped: u32, len: u32) -> u32 {
    const X_TO_THE_8: u32 = 1 << 23;
    let (mut change, mut power) = (flipped, X_TO_THE_8);
    for bit in 0..16 {
        // Selecting by a mask spares the verifier a branch in each round.
        let wanted = core::hint::black_box((len >> bit & 1).wrapping_neg());
        change = multiply(change, power) & wanted | change & !wanted;
        power = multiply(power, power);
    }
    change
}

/// Multiplies polynomials modulo the CRC's own. The highest bit is the constant term.
#[inline(never)]
#[unsafe(no_mangle)]
extern "C" fn multiply(mut left: u32, mut right: u32) -> u32 {
    const POLYNOMIAL: u32 = 0x82f6_3b78;
    let mut product = 0;
    for _ in 0..32 {
        product ^= right & core::hint::black_box((left as i32 >> 31) as u32);
        right = right >> 1 ^ POLYNOMIAL & core::hint::black_box((right & 1).wrapping_neg());
        left <<= 1;
    }
    product
}
