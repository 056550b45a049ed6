//! Amounts such as `500m` and `1Gi`, with exact arithmetic and one canonical spelling.

use std::cmp::Ordering;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::iter::Sum;
use std::ops::{Add, AddAssign, Mul, Sub, SubAssign};
use std::str::FromStr;

use k8s_openapi::apimachinery::pkg::api::resource::Quantity as ApiQuantity;

const NANOS_PER_UNIT: i128 = 1_000_000_000;
const NANOS_PER_MILLI: i128 = 1_000_000;
const BINARY_SUFFIXES: [&str; 7] = ["", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];
/// From 10⁻⁹ upwards, a factor of 1000 apart.
const DECIMAL_SUFFIXES: [&str; 10] = ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"];

/// An amount, exact to 10⁻⁹. It remembers the notation that it was written in, which takes no part in comparisons.
/// Arithmetic saturates.
#[derive(Clone, Copy, Debug, Default)]
pub struct Quantity {
    nanos: i128,
    notation: Notation,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Notation {
    #[default]
    Decimal,
    Binary,
    Exponent,
}

/// Why a text is no quantity. Clients match on these words.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum QuantityError {
    #[error("quantities must match the regular expression '^([+-]?[0-9.]+)([eEinumkKMGTP]*[-+]?[0-9]*)$'")]
    Format,
    #[error("unable to parse quantity's suffix")]
    Suffix,
}

impl Quantity {
    pub const ZERO: Self = Self::from_value(0);

    /// A count, written with decimal suffixes.
    pub const fn from_value(value: i64) -> Self {
        Self { nanos: value as i128 * NANOS_PER_UNIT, notation: Notation::Decimal }
    }

    /// Thousandths, as CPU is counted.
    pub const fn from_milli(milli: i64) -> Self {
        Self { nanos: milli as i128 * NANOS_PER_MILLI, notation: Notation::Decimal }
    }

    /// A size, written with binary suffixes.
    pub const fn from_bytes(bytes: i64) -> Self {
        Self { nanos: bytes as i128 * NANOS_PER_UNIT, notation: Notation::Binary }
    }

    /// Whole units, rounded away from zero.
    pub fn value(&self) -> i64 {
        self.in_steps_of(NANOS_PER_UNIT)
    }

    /// Thousandths, rounded away from zero.
    pub fn milli_value(&self) -> i64 {
        self.in_steps_of(NANOS_PER_MILLI)
    }

    pub fn is_zero(&self) -> bool {
        self.nanos == 0
    }

    pub fn is_negative(&self) -> bool {
        self.nanos < 0
    }

    /// The amount without anything finer than a thousandth, as resource lists hold it.
    #[must_use]
    pub fn rounded_to_milli(self) -> Self {
        let milli = self.nanos.unsigned_abs().div_ceil(NANOS_PER_MILLI.unsigned_abs());
        let nanos = saturate(milli).saturating_mul(NANOS_PER_MILLI) * self.nanos.signum();
        Self { nanos, ..self }
    }

    fn in_steps_of(&self, step: i128) -> i64 {
        let steps = self.nanos.unsigned_abs().div_ceil(step.unsigned_abs());
        let magnitude = i64::try_from(steps).unwrap_or(i64::MAX);
        if self.is_negative() { -magnitude } else { magnitude }
    }

    /// A sum is written like its first term that is not zero.
    fn combined(self, other: Self, nanos: i128) -> Self {
        Self { nanos, notation: if self.is_zero() { other.notation } else { self.notation } }
    }
}

fn saturate(magnitude: u128) -> i128 {
    i128::try_from(magnitude).unwrap_or(i128::MAX)
}

/// The notation of a suffix, and the powers of ten and of 1024 that it stands for.
fn parse_suffix(suffix: &str) -> Result<(Notation, i64, u32), QuantityError> {
    let number = suffix.trim_start_matches(|c| "eEinumkKMGTP".contains(c));
    if !number.strip_prefix(['+', '-']).unwrap_or(number).bytes().all(|b| b.is_ascii_digit()) {
        return Err(QuantityError::Format);
    }
    if let Some((_, step)) = DECIMAL_SUFFIXES.iter().zip(-3..).find(|(known, _)| **known == suffix) {
        return Ok((Notation::Decimal, step * 3, 0));
    }
    if let Some((_, power)) = BINARY_SUFFIXES.iter().zip(0..).find(|(known, _)| **known == suffix) {
        return Ok((Notation::Binary, 0, power));
    }
    let exponent = suffix.strip_prefix(['e', 'E']).and_then(|digits| digits.parse::<i32>().ok());
    exponent.map(|exponent| (Notation::Exponent, exponent.into(), 0)).ok_or(QuantityError::Suffix)
}

/// `whole.fraction × factor × 10^shift`, rounded up. Digits that fall behind the point are folded in from the right,
/// so any number of them is exact.
fn scale(whole: &str, fraction: &str, factor: u128, shift: i64) -> u128 {
    let dropped = fraction.len() as i64 - shift;
    let mut digits = whole.bytes().chain(fraction.bytes()).map(|digit| u128::from(digit - b'0'));
    let (mut carry, mut inexact) = (0, false);
    for _ in 0..dropped {
        let digit = digits.next_back();
        if digit.is_none() && carry == 0 {
            break;
        }
        let sum = digit.unwrap_or(0) * factor + carry;
        inexact |= !sum.is_multiple_of(10);
        carry = sum / 10;
    }
    let kept = digits.fold(0u128, |sum, digit| sum.saturating_mul(10).saturating_add(digit));
    let zeros = 10u128.saturating_pow((-dropped).clamp(0, 40) as u32);
    kept.saturating_mul(factor).saturating_mul(zeros).saturating_add(carry + u128::from(inexact))
}

fn split_digits(text: &str) -> (&str, &str) {
    text.split_at(text.bytes().take_while(u8::is_ascii_digit).count())
}

impl FromStr for Quantity {
    type Err = QuantityError;

    fn from_str(text: &str) -> Result<Self, QuantityError> {
        if text.is_empty() {
            return Err(QuantityError::Format);
        }
        let (whole, rest) = split_digits(text.strip_prefix(['+', '-']).unwrap_or(text));
        let (fraction, suffix) = rest.strip_prefix('.').map_or(("", rest), split_digits);
        let (notation, tens, kibis) = parse_suffix(suffix)?;
        let mut nanos = saturate(scale(whole, fraction, 1024u128.pow(kibis), tens + 9));
        if notation == Notation::Binary {
            nanos = nanos.min(Self::from_bytes(i64::MAX).nanos);
        }
        Ok(Self { nanos: if text.starts_with('-') { -nanos } else { nanos }, notation })
    }
}

/// Divides by `base` while that is exact, at most `limit` times.
fn factor_out(mut number: i128, base: i128, limit: usize) -> (i128, usize) {
    let mut times = 0;
    while times < limit && number % base == 0 {
        number /= base;
        times += 1;
    }
    (number, times)
}

impl fmt::Display for Quantity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_zero() {
            return f.write_str("0");
        }
        let units = self.nanos / NANOS_PER_UNIT;
        if self.notation == Notation::Binary && self.nanos % NANOS_PER_UNIT == 0 && units.unsigned_abs() >= 1024 {
            let (number, power) = factor_out(units, 1024, BINARY_SUFFIXES.len() - 1);
            return write!(f, "{number}{}", BINARY_SUFFIXES[power]);
        }
        if self.notation == Notation::Exponent {
            return match factor_out(self.nanos, 1000, usize::MAX) {
                (number, 3) => write!(f, "{number}"),
                (number, steps) => write!(f, "{number}e{}", steps as i64 * 3 - 9),
            };
        }
        let (number, steps) = factor_out(self.nanos, 1000, DECIMAL_SUFFIXES.len() - 1);
        write!(f, "{number}{}", DECIMAL_SUFFIXES[steps])
    }
}

impl TryFrom<&ApiQuantity> for Quantity {
    type Error = QuantityError;

    fn try_from(quantity: &ApiQuantity) -> Result<Self, QuantityError> {
        quantity.0.parse()
    }
}

impl From<Quantity> for ApiQuantity {
    fn from(quantity: Quantity) -> Self {
        Self(quantity.to_string())
    }
}

impl PartialEq for Quantity {
    fn eq(&self, other: &Self) -> bool {
        self.nanos == other.nanos
    }
}

impl Eq for Quantity {}

impl Hash for Quantity {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.nanos.hash(state);
    }
}

impl Ord for Quantity {
    fn cmp(&self, other: &Self) -> Ordering {
        self.nanos.cmp(&other.nanos)
    }
}

impl PartialOrd for Quantity {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Add for Quantity {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        self.combined(other, self.nanos.saturating_add(other.nanos))
    }
}

impl Sub for Quantity {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        self.combined(other, self.nanos.saturating_sub(other.nanos))
    }
}

impl Mul<i64> for Quantity {
    type Output = Self;

    fn mul(self, times: i64) -> Self {
        Self { nanos: self.nanos.saturating_mul(times.into()), ..self }
    }
}

impl AddAssign for Quantity {
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl SubAssign for Quantity {
    fn sub_assign(&mut self, other: Self) {
        *self = *self - other;
    }
}

impl Sum for Quantity {
    fn sum<I: Iterator<Item = Self>>(terms: I) -> Self {
        terms.fold(Self::ZERO, Add::add)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Quantity {
        text.parse().unwrap()
    }

    #[test]
    fn every_amount_has_one_spelling() {
        let cases = [
            ("0.5", "500m"),
            ("1024Mi", "1Gi"),
            ("1.5Gi", "1536Mi"),
            ("0.1Ki", "102400m"),
            ("0.5Ki", "512"),
            ("1000", "1k"),
            ("1024", "1024"),
            ("+12e6", "12e6"),
            ("1e4", "10e3"),
            ("1E", "1E"),
            ("-1500m", "-1500m"),
            ("0Gi", "0"),
            (".1n", "1n"),
            ("1e-2147483648", "1e-9"),
            ("1.0000000000000000000000000000000000000000000000001", "1000000001n"),
            ("9Ei", "9223372036854775807"),
        ];
        for (text, canonical) in cases {
            assert_eq!(parse(text).to_string(), canonical, "{text}");
        }
    }

    #[test]
    fn malformed_text_names_its_fault() {
        for text in ["", "1 GB", "1GB", "1.2.3", "abc", "1é"] {
            assert_eq!(text.parse::<Quantity>(), Err(QuantityError::Format), "{text}");
        }
        for text in ["1K", "1mi", "1e", "1e99999999999"] {
            assert_eq!(text.parse::<Quantity>(), Err(QuantityError::Suffix), "{text}");
        }
    }

    #[test]
    fn integer_views_round_up_and_saturate() {
        assert_eq!((parse("1001m").value(), parse("100u").milli_value()), (2, 1));
        assert_eq!(parse("1e2147483647").value(), i64::MAX);
        assert_eq!(parse("100u").rounded_to_milli().to_string(), "1m");
    }

    #[test]
    fn a_sum_is_written_like_its_first_term() {
        assert_eq!((Quantity::ZERO + parse("1Gi") + parse("1024")).to_string(), "1048577Ki");
        assert_eq!((parse("1") - parse("250m")).to_string(), "750m");
    }

    #[test]
    fn whatever_parses_survives_printing() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            let text: String =
                (0..rng.usize(1..9)).filter_map(|_| rng.choice(*b"0011259.-eEKMGimn")).map(char::from).collect();
            if let Ok(quantity) = text.parse::<Quantity>() {
                assert_eq!(parse(&quantity.to_string()), quantity, "{text}");
            }
        }
    }

    #[test]
    fn fuzz_quantities() {
        keelson_fuzz::fuzz(&["1.5Gi", "-100m", "+12e6", "0.000000001E", "7Ei"].map(String::from), |text| {
            let Ok(amount) = text.parse::<Quantity>() else { return false };
            assert_eq!(amount.to_string().parse(), Ok(amount));
            assert_eq!(amount.value().signum(), amount.milli_value().signum());
            for derived in [amount + amount, Quantity::ZERO - amount - amount, amount.rounded_to_milli()] {
                assert_eq!(derived.is_zero(), derived.to_string() == "0");
            }
            true
        });
    }

    #[test]
    fn cost_is_linear_in_the_digits() {
        let digits = |count| format!("{0}.{0}Ki", "7".repeat(count));
        keelson_fuzz::assert_linear("digits", 10_000, digits, |text| text.parse::<Quantity>().unwrap());
    }
}
