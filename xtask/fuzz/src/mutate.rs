//! Small changes to bytes, texts and JSON, biased towards what parsers get wrong.

use std::fmt::Debug;
use std::ops::Range;

use fastrand::Rng;
use serde_json::{Value, json};

/// Mutants of mutants would otherwise grow without end.
const MOST_BYTES: usize = 8 << 10;
const MOST_VALUES: usize = 1000;

const AWKWARD_TEXTS: [&str; 24] = [
    "",
    "0",
    "-1",
    "2147483647",
    "4294967296",
    "9223372036854775807",
    "-9223372036854775808",
    "340282366920938463463374607431768211456",
    "e2147483647",
    "e-2147483648",
    "100%",
    ".",
    "/",
    "../",
    "~",
    "\\",
    "\"",
    " ",
    "\n",
    "\0",
    "é",
    "\u{feff}",
    "9999-12-31T23:59:59Z",
    "0000-01-01T00:00:00Z",
];

pub trait Mutate: Clone + Debug {
    /// Makes one change, perhaps with a piece of `donor`.
    fn mutate(&mut self, donor: &Self, random: &mut Rng);
}

fn awkward_text(random: &mut Rng) -> &'static str {
    AWKWARD_TEXTS[random.usize(..AWKWARD_TEXTS.len())]
}

/// Mostly a short one.
fn stretch(length: usize, random: &mut Rng) -> Range<usize> {
    let (start, longest) = (random.usize(..=length), 1 << random.usize(..7));
    start..length.min(start + random.usize(..=longest))
}

impl Mutate for Vec<u8> {
    fn mutate(&mut self, donor: &Self, random: &mut Rng) {
        let place = stretch(self.len(), random);
        let piece = match random.u8(..8) {
            0 => Vec::new(),
            1 => awkward_text(random).into(),
            2 => donor[stretch(donor.len(), random)].to_vec(),
            3 => self[place.clone()].repeat(1 << random.usize(1..8)),
            // These keep the length, and so whatever counts the bytes around them.
            4 => vec![[0, 0x7f, 0x80, 0xff][random.usize(..4)]; place.len()],
            change => {
                if let Some(byte) = self.get_mut(place.start) {
                    *byte ^= if change == 5 { random.u8(..) } else { 1 << random.u8(..8) };
                }
                return;
            }
        };
        self.splice(place, piece);
        self.truncate(MOST_BYTES);
    }
}

impl Mutate for String {
    fn mutate(&mut self, donor: &Self, random: &mut Rng) {
        let mut bytes = std::mem::take(self).into_bytes();
        bytes.mutate(&donor.clone().into_bytes(), random);
        *self = Self::from_utf8_lossy(&bytes).into();
    }
}

impl Mutate for Value {
    fn mutate(&mut self, donor: &Self, random: &mut Rng) {
        let (own, theirs) = (pointers(self), pointers(donor));
        let from = &theirs[random.usize(..theirs.len())];
        let piece = donor.pointer(from).filter(|_| own.len() < MOST_VALUES).cloned().unwrap_or_default();
        let Some(place) = self.pointer_mut(&own[random.usize(..own.len())]) else { return };
        match (random.u8(..8), place) {
            (0, place) => *place = piece,
            (1, place) => {
                *place = [json!(null), json!({}), json!([]), json!([{}]), json!(1e308)][random.usize(..5)].clone()
            }
            (2 | 3, Self::String(text)) => *text = awkward_text(random).into(),
            (_, Self::String(text)) => text.mutate(&piece.as_str().unwrap_or_default().into(), random),
            (_, Self::Bool(flag)) => *flag = !*flag,
            (_, Self::Array(items)) if own.len() < MOST_VALUES && random.bool() => items.extend(items.first().cloned()),
            (_, Self::Array(items)) => drop(items.pop()),
            (2 | 3, Self::Object(entries)) => drop(entries.insert(from.rsplit('/').take(1).collect(), piece)),
            (_, Self::Object(entries)) => entries.retain(|_, _| random.u8(..4) > 0),
            (_, place) => {
                *place = [0, -1, 65_536, i32::MAX.into(), i32::MIN.into(), i64::MAX, i64::MIN][random.usize(..7)].into()
            }
        }
    }
}

/// The JSON pointer of every value in `whole`, its own included.
fn pointers(whole: &Value) -> Vec<String> {
    let (mut found, mut pending) = (Vec::new(), vec![(String::new(), whole)]);
    while let Some((pointer, value)) = pending.pop() {
        let items = value.as_array().into_iter().flatten().enumerate();
        pending.extend(items.map(|(index, item)| (format!("{pointer}/{index}"), item)));
        let escaped = |key: &str| key.replace('~', "~0").replace('/', "~1");
        let entries = value.as_object().into_iter().flatten();
        pending.extend(entries.map(|(key, entry)| (format!("{pointer}/{}", escaped(key)), entry)));
        found.push(pointer);
    }
    found
}
