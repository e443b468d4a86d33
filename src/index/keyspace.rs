//! Ranges of keys, and estimates of their length in pages from one page of them.
//!
//! A key is read as a fraction with one digit for each character. The digits of each place are the kinds of character
//! that were seen there. A bad estimate costs extra requests, but never loses a key.

/// Later characters can't change a guess that a `f64` holds.
const MAX_PLACES: usize = 256;

/// Kinds of character, in order. Hex digits are apart so that hashes have no gaps.
const KINDS: [(char, char); 5] = [('0', '9'), ('A', 'F'), ('G', 'Z'), ('a', 'f'), ('g', 'z')];

/// The keys after one, up to and including another. `None` is no bound.
#[derive(Clone, Debug, Default)]
pub struct Span {
    pub after: Option<String>,
    pub until: Option<String>,
}

impl Span {
    pub fn contains(&self, key: &str) -> bool {
        self.after.as_deref().is_none_or(|after| key > after)
            && self.until.as_deref().is_none_or(|until| key <= until)
    }

    /// Whether it may hold keys that begin with `path` and don't sort before `from`.
    pub fn overlaps(&self, path: &str, from: &str) -> bool {
        self.until.as_deref().is_none_or(|until| until >= from)
            && self.after.as_deref().is_none_or(|after| after < path || after.starts_with(path))
    }
}

/// The digits of one place: ascending runs of characters.
#[derive(Clone, Debug, Default)]
struct Place(Vec<(char, char)>);

impl Place {
    fn has(&self, digit: char) -> bool {
        self.0.iter().any(|run| (run.0..=run.1).contains(&digit))
    }

    fn admit(&mut self, digit: char) {
        if self.has(digit) {
            return;
        }
        match self.0.last_mut() {
            Some(run) if !digit.is_ascii() && !run.0.is_ascii() => {
                *run = (run.0.min(digit), run.1.max(digit))
            }
            _ => {
                let kind = KINDS.into_iter().find(|kind| (kind.0..=kind.1).contains(&digit));
                self.0.push(kind.unwrap_or((digit, digit)));
                self.0.sort_unstable();
            }
        }
    }

    /// How many digits come before `limit`.
    fn rank(&self, limit: u32) -> u64 {
        self.0.iter().map(|run| u64::from(limit.min(run.1 as u32 + 1).saturating_sub(run.0 as u32))).sum()
    }

    fn radix(&self) -> u64 {
        self.rank(u32::MAX)
    }

    fn digit(&self, rank: u64) -> Option<char> {
        self.0.iter().flat_map(|run| run.0..=run.1).nth(rank as usize)
    }
}

#[derive(Debug)]
pub struct Density {
    places: Vec<Place>,
    /// What one step in each place is worth.
    weights: Vec<f64>,
    page_width: f64,
    /// The stretch that was seen, and its length in pages.
    seen: (String, String),
    seen_pages: f64,
}

impl Density {
    /// From the sorted `keys` that follow `after`, for pages of `page_keys`.
    pub fn of(after: Option<&str>, keys: &[&str], page_keys: usize) -> Option<Self> {
        let (first, last) = (*keys.first()?, *keys.last()?);
        let after = after.unwrap_or(first);
        let mut places: Vec<Place> = Vec::new();
        for key in keys.iter().step_by(keys.len() / 50 + 1).chain([&after, &last]) {
            for (at, digit) in key.chars().take(MAX_PLACES).enumerate() {
                if at == places.len() {
                    places.push(Place::default());
                }
                places[at].admit(digit);
            }
        }
        // The leading digits of a number or a hash barely move within a page, but are like the rest.
        let shared = after.chars().zip(last.chars()).take_while(|(a, b)| a == b).count();
        for at in (1..places.len().min(shared + 2)).rev() {
            if places[at - 1].0.iter().all(|run| KINDS.contains(run) && places[at].has(run.0)) {
                places[at - 1] = places[at].clone();
            }
        }
        let weights = places.iter().scan(1.0, |weight, place| {
            *weight /= place.radix() as f64;
            Some(*weight)
        });
        let mut density = Self {
            weights: weights.collect(),
            places,
            page_width: 1.0,
            seen: (after.into(), last.into()),
            seen_pages: 1.0,
        };
        // A gap before the first key counts once, however few keys follow it.
        let [whole, own] = [after, first].map(|from| density.pages_between(from, Some(last)));
        density.page_width = whole.max(own * page_keys as f64 / keys.len() as f64);
        density.seen_pages = whole / density.page_width;
        (density.page_width > 0.0).then_some(density)
    }

    /// The width of one of its pages, in pages of `other`.
    pub fn relative_to(&self, other: &Self) -> f64 {
        other.pages_between(&self.seen.0, Some(&self.seen.1)) / self.seen_pages
    }

    fn digits(&self, key: &str) -> Vec<u64> {
        let mut digits = vec![0; self.places.len()];
        for ((digit, place), character) in digits.iter_mut().zip(&self.places).zip(key.chars()) {
            *digit = place.rank(character as u32);
            if !place.has(character) {
                break;
            }
        }
        digits
    }

    /// `to` is `None` for the end of all keys.
    pub fn pages_between(&self, from: &str, to: Option<&str>) -> f64 {
        let (whole, to) = (if to.is_none() { 1.0 } else { 0.0 }, self.digits(to.unwrap_or_default()));
        let steps = self.digits(from).into_iter().zip(to).map(|(from, to)| to as f64 - from as f64);
        steps.zip(&self.weights).fold(whole, |sum, (steps, weight)| sum + steps * weight) / self.page_width
    }

    /// A string that sorts about `pages` after `from`.
    pub fn ahead(&self, from: &str, pages: f64) -> Option<String> {
        let distance = pages * self.page_width;
        let last = self.weights.iter().position(|weight| *weight * 16.0 <= distance);
        let last = last.unwrap_or(self.weights.len().checked_sub(1)?);
        let mut digits = self.digits(from);
        digits.truncate(last + 1);
        let mut carry = (distance / self.weights[last]) as u64;
        for (digit, place) in digits.iter_mut().zip(&self.places).rev() {
            let sum = digit.saturating_add(carry);
            (*digit, carry) = (sum % place.radix(), sum / place.radix());
        }
        let key: String =
            digits.iter().zip(&self.places).map(|(rank, place)| place.digit(*rank)).collect::<Option<_>>()?;
        // MinIO refuses parameters that look like path tricks.
        let is_plain = key.split_terminator('/').all(|part| !matches!(part.trim(), "" | "." | ".."));
        (carry == 0 && is_plain).then_some(key)
    }
}
