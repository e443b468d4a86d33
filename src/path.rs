//! Paths within a mount: names joined by `/`, with none at either end. The root is the empty path.

pub fn join(dir: &str, name: &str) -> String {
    if dir.is_empty() { name.to_owned() } else { format!("{dir}/{name}") }
}

/// The directory and the name of a path.
pub fn split(path: &str) -> (&str, &str) {
    path.rsplit_once('/').unwrap_or(("", path))
}

/// Whether `path` is `dir` or lies below it.
pub fn is_within(path: &str, dir: &str) -> bool {
    dir.is_empty() || path.strip_prefix(dir).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

/// What `path`, which is within `from`, becomes when `from` is renamed to `to`.
pub fn rebase(path: &str, from: &str, to: &str) -> String {
    format!("{to}{}", path.strip_prefix(from).unwrap_or_default())
}

/// The prefixes above one that ends in `/`, from the empty one down.
pub fn prefixes_above(prefix: &str) -> impl Iterator<Item = &str> {
    let ends = std::iter::once(0).chain(prefix.match_indices('/').map(|(slash, _)| slash + 1));
    ends.map(|end| &prefix[..end]).filter(move |it| *it != prefix)
}
