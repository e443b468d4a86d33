//! Matching paths within a mount.
//!
//! Each name of a path is matched by itself. That keeps `*` from crossing a `/`, and the time for a name
//! within the product of its length and the pattern's.

use std::str::FromStr;

use super::MAX_KEY_BYTES;

/// Patterns with `*`, `?` and `[abc]`, written joined by `:`.
#[derive(Clone, Debug, Default, serde::Serialize, serde::Deserialize)]
#[serde(from = "String", into = "String")]
pub struct Patterns(Vec<PathPattern>, String);

impl From<String> for Patterns {
    fn from(text: String) -> Self {
        Self::new(&text)
    }
}

impl From<Patterns> for String {
    fn from(patterns: Patterns) -> Self {
        patterns.1
    }
}

#[derive(Clone, Debug)]
struct PathPattern {
    /// One for each of the path's last names.
    names: Vec<NamePattern>,
    /// Whether those names must be the whole path.
    is_anchored: bool,
}

#[derive(Clone, Debug)]
struct NamePattern {
    /// The plain text at its two ends. Every written file meets dozens of patterns, and this settles nearly all.
    ends: [String; 2],
    glob: glob::Pattern,
}

impl NamePattern {
    fn matches(&self, name: &str) -> bool {
        // The C library takes far longer to compare an empty string, whose pointer leads nowhere, than a short one.
        let [start, end] = &self.ends;
        (start.is_empty() || name.starts_with(start))
            && (end.is_empty() || name.ends_with(end))
            && self.glob.matches(name)
    }
}

impl Patterns {
    /// For lists that are part of the program. A user's list goes through `parse`, which names what this
    /// leaves out.
    pub fn new(text: &str) -> Self {
        Self(each(text).flatten().collect(), text.into())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether a path with this last name can match.
    pub fn may_match(&self, name: &str) -> bool {
        self.0.iter().any(|it| it.names.last().is_some_and(|last| last.matches(name)))
    }

    /// `path` is relative to the mount's root. A pattern with no `/` looks only at its last name.
    pub fn matches(&self, path: &str) -> bool {
        let name = path.rsplit('/').next().unwrap_or(path);
        self.0.iter().any(|it| it.names.last().is_some_and(|last| last.matches(name)) && it.matches(path))
    }
}

impl FromStr for Patterns {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        each(text).collect::<Result<_, _>>().map(|patterns| Self(patterns, text.into()))
    }
}

fn each(text: &str) -> impl Iterator<Item = Result<PathPattern, String>> {
    text.split(':').map(str::trim).filter(|pattern| !pattern.is_empty()).map(|pattern| {
        PathPattern::parse(pattern).map_err(|problem| format!("the pattern '{pattern:.200}' {problem}"))
    })
}

impl PathPattern {
    fn parse(pattern: &str) -> Result<Self, String> {
        let relative = pattern.strip_prefix('/').unwrap_or(pattern);
        let names = relative.split('/').map(|name| match name {
            "" | "." | ".." if pattern.contains('/') => Err("has a name that is empty, '.' or '..'".into()),
            "**" if pattern.contains('/') => Err("has '**', but each '*' stays within one name".into()),
            name => name_pattern(name),
        });
        Ok(Self { names: names.collect::<Result<_, _>>()?, is_anchored: pattern.starts_with('/') })
    }

    fn matches(&self, path: &str) -> bool {
        let mut names = path.rsplit('/');
        self.names.iter().rev().all(|pattern| names.next().is_some_and(|name| pattern.matches(name)))
            && !(self.is_anchored && names.next().is_some())
    }
}

/// Respells what `glob` would refuse or read another way: `**`, a `[` that opens no set, and `[!`.
fn name_pattern(name: &str) -> Result<NamePattern, String> {
    let (mut spelled, mut shortest_match) = (String::new(), 0);
    let mut chars = name.chars();
    while let Some(char) = chars.next() {
        shortest_match += usize::from(char != '*');
        if shortest_match > MAX_KEY_BYTES {
            return Err(format!("matches only names longer than a key's {MAX_KEY_BYTES} bytes"));
        }
        match char {
            '*' if spelled.ends_with('*') => {}
            '[' => match chars.as_str().split_once(']') {
                Some((set, _)) if is_backwards(set) => {
                    return Err(format!("has the backward range [{set}]"));
                }
                Some((set, rest)) if !set.is_empty() => {
                    // No name holds a `/`, so that member only keeps `!` from negating the set.
                    spelled.extend([if set.starts_with('!') { "[/" } else { "[" }, set, "]"]);
                    chars = rest.chars();
                }
                _ => spelled.push_str("[[]"),
            },
            char => spelled.push(char),
        }
    }
    let glob = glob::Pattern::new(&spelled).map_err(|error| format!("can't be read: {}", error.msg))?;
    let plain = || name.split(['*', '?', '[', ']']);
    Ok(NamePattern {
        ends: [plain().next(), plain().next_back()].map(|end| end.unwrap_or_default().into()),
        glob,
    })
}

/// Whether the set has only ranges such as `9-0`, which hold nothing.
fn is_backwards(set: &str) -> bool {
    let set: Vec<char> = set.chars().collect();
    !set.is_empty() && set.chunks(3).all(|range| matches!(range, [first, '-', last] if first > last))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::values::patterns;

    #[track_caller]
    fn check(pattern: &str, matched: &[&str], unmatched: &[&str]) {
        let patterns = patterns(pattern).unwrap();
        matched.iter().for_each(|path| assert!(patterns.matches(path), "{pattern} misses {path}"));
        unmatched.iter().for_each(|path| assert!(!patterns.matches(path), "{pattern} matches {path}"));
    }

    #[test]
    fn a_pattern_matches_as_many_last_names_as_it_has() {
        check("*.json", &["a.json", ".json", "x/y/a.json"], &["a.json/b", "a.JSON"]);
        check("a*", &["x/ab"], &["ab/x"]);
        check("log/*.json", &["log/1.json", "t/log/1.json"], &["1.json", "log/x/1.json", "blog/1.json"]);
        check("/latest", &["latest"], &["run/latest"]);
        check("/*/done", &["run/done"], &["done", "a/run/done"]);
        check("a?b:a[+-9]b", &["a.b"], &["a/b"]);
        check("none", &[], &["none"]);
    }

    #[test]
    fn only_stars_question_marks_and_sets_are_special() {
        check(" a : :b ", &["a", "b"], &[" a ", ""]);
        check("step[-_]?", &["step-1", "step_é"], &["step.1", "step-"]);
        check("a[*", &["a[", "a[b"], &["ab"]);
        check("a[]b]", &["a[]b]"], &["ab", "a]"]);
        check("[[]x]", &["[x]"], &["x"]);
        check("{a}", &["{a}"], &["a"]);
        check(r"a\*", &[r"a\", r"a\b"], &["a*"]);
        check("a**b:***c", &["ab", "axyb", "c"], &["a/b"]);
        check("**", &["a", "a/b"], &[]);
        check("[!a]:x[!]:y[^a]:z[!-#]", &["!", "a", "x!", "y^", "ya", "z\""], &["b", "yb", "z-"]);
    }

    #[test]
    fn many_sets_and_stars_stay_cheap() {
        let digits = "7".repeat(200);
        check(&"[0-9]".repeat(200), &[&digits], &[&digits[1..], &format!("{}x", &digits[1..])]);
        check(&format!("{}8", "*7".repeat(100)), &[&format!("{digits}8")], &[&digits]);
    }

    #[test]
    fn a_pattern_that_cannot_match_is_refused_by_name() {
        for (pattern, problem) in [
            ("done-[9-0]", "backward range"),
            ("logs/", "empty"),
            ("a//b", "empty"),
            ("./done", "'.'"),
            ("a/**/b", "one name"),
            ("{a,b}", "comma"),
        ] {
            let refusal = patterns(&format!("fine:{pattern}")).unwrap_err();
            assert!(refusal.contains(pattern) && refusal.contains(problem), "{refusal}");
        }
        let refusal = format!("done-{}", "[0-9]".repeat(5000)).parse::<Patterns>().unwrap_err();
        assert!(refusal.contains("'done-[0-9]") && refusal.ends_with("1024 bytes"), "{refusal}");
    }
}
