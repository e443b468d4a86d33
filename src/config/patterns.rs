//! Matching file names.

/// File name patterns with `*`, `?` and `[abc]`.
#[derive(Clone, Debug, Default)]
pub struct Patterns(Vec<wildmatch::WildMatch>);

impl Patterns {
    /// From patterns joined by `:`.
    pub fn new(text: &str) -> Self {
        Self(text.split(':').filter(|part| !part.is_empty()).flat_map(spellings).collect())
    }

    pub fn matches(&self, name: &str) -> bool {
        self.0.iter().any(|pattern| pattern.matches(name))
    }
}

/// One pattern for each way through the `[abc]` sets of `pattern`, which wildmatch lacks.
fn spellings(pattern: &str) -> Vec<wildmatch::WildMatch> {
    const MOST: usize = 4096;
    let (mut heads, mut rest) = (vec![String::new()], pattern.trim());
    while let Some((before, (set, after))) =
        rest.split_once('[').and_then(|(before, tail)| Some((before, tail.split_once(']')?)))
    {
        let set = members(set);
        if set.is_empty() || heads.len() * set.len() > MOST {
            break;
        }
        heads = heads.iter().flat_map(|head| set.iter().map(move |c| format!("{head}{before}{c}"))).collect();
        rest = after;
    }
    heads.iter().map(|head| wildmatch::WildMatch::new(&format!("{head}{rest}"))).collect()
}

/// The characters of a set such as `-_` or `0-9`.
fn members(set: &str) -> Vec<char> {
    let set: Vec<char> = set.chars().collect();
    let (mut found, mut rest) = (Vec::new(), set.as_slice());
    loop {
        rest = match rest {
            [first, '-', last, rest @ ..] if last.is_ascii() => {
                found.extend(*first..=*last);
                rest
            }
            [single, rest @ ..] => {
                found.push(*single);
                rest
            }
            [] => return found,
        };
    }
}
