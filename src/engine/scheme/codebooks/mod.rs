//! The codebooks of GGUF's IQ2 and IQ3 types.
//!
//! They are part of the format. Iwan Kawrakow made them for ggml, whose licence is beside them. A
//! file has a word for each entry, in order, and each of its digits names one of the magnitudes.

use std::sync::LazyLock;

use super::BlockType;

/// The neighbours in a row that are rounded together: one or two entries, and their signs.
pub const VECTOR: usize = 8;

pub struct Codebook {
    /// The magnitudes are in ascending order.
    pub magnitudes: &'static [i8],
    /// An entry has so many weights, 8 or 4.
    pub width: usize,
    /// Whether only seven signs of a vector are stored, and the last makes the negative ones even.
    pub has_even_signs: bool,
    /// A group's scale is an odd multiple of this, from 1 to 31.
    pub scale_unit: f32,
    /// A group's step is first guessed as the sum of its root mean square and its peak, each times
    /// one of these.
    pub guess: [f32; 2],
    /// The digits of each entry, four bits to each, with the first one lowest.
    pub entries: Vec<u32>,
    /// Each half of each entry, as a number in the base of how many magnitudes there are.
    pub halves: Vec<[u8; 2]>,
    /// Maps a pair of halves to the entry that they make, if they make one.
    by_halves: Vec<u16>,
    /// The digit of each magnitude.
    digits: [u8; 64],
}

const TWO_BITS: &[i8] = &[8, 25, 43];

static IQ2_XXS: LazyLock<Codebook> =
    LazyLock::new(|| Codebook::new(include_str!("iq2_xxs.txt"), TWO_BITS, true, 0.125));
static IQ2_XS: LazyLock<Codebook> =
    LazyLock::new(|| Codebook::new(include_str!("iq2_xs.txt"), TWO_BITS, true, 0.125));
static IQ2_S: LazyLock<Codebook> =
    LazyLock::new(|| Codebook::new(include_str!("iq2_s.txt"), TWO_BITS, false, 0.125));
static IQ3_XXS: LazyLock<Codebook> = LazyLock::new(|| {
    Codebook::new(include_str!("iq3_xxs.txt"), &[4, 12, 20, 28, 36, 44, 52, 62], true, 0.25)
});
static IQ3_S: LazyLock<Codebook> = LazyLock::new(|| {
    Codebook::new(include_str!("iq3_s.txt"), &[1, 3, 5, 7, 9, 11, 13, 15], false, 1.0)
});

impl BlockType {
    pub fn codebook(self) -> Option<&'static Codebook> {
        Some(match self {
            Self::Iq2Xxs => &IQ2_XXS,
            Self::Iq2Xs => &IQ2_XS,
            Self::Iq2S => &IQ2_S,
            Self::Iq3Xxs => &IQ3_XXS,
            Self::Iq3S => &IQ3_S,
            _ => return None,
        })
    }
}

impl Codebook {
    /// How many different halves an entry of any codebook can have: 3⁴, or 8².
    pub const MAX_HALVES: usize = 81;

    fn new(text: &str, magnitudes: &'static [i8], has_even_signs: bool, scale_unit: f32) -> Self {
        let digits_of = |word: &str| Vec::from_iter(word.bytes().map(|digit| digit - b'0'));
        let words = Vec::from_iter(text.split_whitespace().map(digits_of));
        let mut book = Self {
            magnitudes,
            width: words[0].len(),
            has_even_signs,
            scale_unit,
            guess: [0.0; 2],
            entries: Vec::new(),
            halves: Vec::new(),
            by_halves: vec![0; Self::MAX_HALVES * Self::MAX_HALVES],
            digits: [0; 64],
        };
        for (digit, &magnitude) in (0..).zip(magnitudes) {
            book.digits[magnitude as usize] = digit;
        }
        for (entry, word) in (0..).zip(&words) {
            let (left, right) = word.split_at(book.width / 2);
            let halves = [left, right].map(|half| book.half(half.iter().copied()));
            book.by_halves[Self::pair(halves)] = entry;
            book.halves.push(halves);
            book.entries.push(word.iter().rfold(0, |all, &digit| all << 4 | u32::from(digit)));
        }
        Self { guess: book.guess_factors(), ..book }
    }

    fn half(&self, digits: impl Iterator<Item = u8>) -> u8 {
        digits.fold(0, |number, digit| number * self.magnitudes.len() as u8 + digit)
    }

    fn pair([left, right]: [u8; 2]) -> usize {
        usize::from(left) * Self::MAX_HALVES + usize::from(right)
    }

    pub fn magnitude(&self, entry: usize, place: usize) -> i8 {
        self.magnitudes[(self.entries[entry] >> (4 * place) & 15) as usize]
    }

    /// Finds the entry that has these levels' magnitudes.
    #[inline]
    pub fn entry_of(&self, levels: &[i8]) -> u16 {
        let digit = |level: &i8| self.digits[usize::from(level.unsigned_abs())];
        let (left, right) = levels.split_at(self.width / 2);
        self.by_halves[Self::pair([left, right].map(|half| self.half(half.iter().map(digit))))]
    }

    /// The shares are those that gave SmolLM2's weights the least error.
    fn guess_factors(&self) -> [f32; 2] {
        let places = |entry| (0..self.width).map(move |place| self.magnitude(entry, place));
        let all = (0..self.entries.len()).flat_map(places);
        let squares: i32 = all.map(|magnitude| i32::from(magnitude).pow(2)).sum();
        let rms = (squares as f32 / (self.entries.len() * self.width) as f32).sqrt();
        let peak = f32::from(self.magnitudes[self.magnitudes.len() - 1]);
        let [of_rms, of_peak] = if self.width == VECTOR { [0.6, 0.5] } else { [0.7, 0.6] };
        [of_rms / rms, of_peak / peak]
    }
}
