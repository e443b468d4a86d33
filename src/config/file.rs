//! The TOML form: options and `source` at the top, or a `[dir.NAME]` table for each mount.

use std::io::Read;
use std::path::{Path, PathBuf};

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::plan::Dir;
use super::settings::canonical;
use super::{ConfigError, Location, Settings};

const LARGEST_BYTES: u64 = 1 << 20;

pub(super) struct ConfigFile {
    pub shared: Settings,
    pub dirs: Vec<Dir>,
}

impl ConfigFile {
    pub fn read(path: &Path) -> Result<Self, ConfigError> {
        let mut text = String::new();
        let read =
            std::fs::File::open(path).and_then(|file| file.take(LARGEST_BYTES + 1).read_to_string(&mut text));
        let why = match read {
            Ok(length) if length as u64 <= LARGEST_BYTES => return Self::parse(&text, path),
            Ok(_) => "it is larger than 1 MiB".into(),
            Err(error) if error.kind() == std::io::ErrorKind::InvalidData => "save it as UTF-8".into(),
            Err(error) => error.to_string(),
        };
        Err(ConfigError::Malformed(format!("cannot read {}: {why}", path.display())))
    }

    /// `path` names the file in errors, and relative paths start beside it.
    pub fn parse(text: &str, path: &Path) -> Result<Self, ConfigError> {
        let base = std::path::absolute(path).ok().and_then(|path| Some(path.parent()?.to_owned()));
        let parser = Parser { text, path, base };
        // The error's own Display would quote the line, password and all.
        let top = DeTable::parse(text).map_err(|error| {
            let place = parser.place(error.span().map_or(0, |span| span.start));
            ConfigError::Malformed(error.message().into()).at(place)
        })?;
        let mut dirs = Vec::new();
        let (source, shared) = parser.table(top.get_ref(), Some(&mut dirs))?;
        let refuse = |why: &str| Err(ConfigError::Malformed(why.into()).at(path.display().to_string()));
        match source {
            Some(source) if dirs.is_empty() => {
                dirs.push(Dir { name: None, source, own: Settings::default() })
            }
            Some(_) => return refuse("give either one source or [dir.NAME] tables, not both"),
            None if dirs.is_empty() => return refuse("it needs source = \"s3://...\" or [dir.NAME] tables"),
            None => {}
        }
        Ok(Self { shared, dirs })
    }
}

struct Parser<'a> {
    text: &'a str,
    path: &'a Path,
    base: Option<PathBuf>,
}

impl Parser<'_> {
    fn place(&self, offset: usize) -> String {
        let line = 1 + self.text.bytes().take(offset).filter(|byte| *byte == b'\n').count();
        format!("{}:{line}", self.path.display())
    }

    /// Only the top table, for which `dirs` is given, may hold directories.
    fn table(
        &self,
        table: &DeTable,
        mut dirs: Option<&mut Vec<Dir>>,
    ) -> Result<(Option<Location>, Settings), ConfigError> {
        let mut settings = Settings { base: self.base.clone(), ..Settings::default() };
        let mut source = None;
        for (key, value) in in_written_order(table) {
            let place = self.place(key.span().start);
            let (name, value) = (canonical(key.get_ref()), value.get_ref());
            let outcome = match (name.as_str(), value, &mut dirs) {
                ("dir", DeValue::Table(tables), Some(dirs)) => {
                    dirs.extend(self.dirs(tables)?);
                    Ok(())
                }
                ("source", ..) => {
                    scalar(value).and_then(|text| text.parse()).map(|found| source = Some(found))
                }
                _ => texts(&name, value).and_then(|texts| {
                    texts.iter().try_for_each(|text| settings.push(key.get_ref(), Some(text), Some(&place)))
                }),
            };
            outcome.map_err(|error| error.at(&place))?;
        }
        Ok((source, settings))
    }

    fn dirs(&self, tables: &DeTable) -> Result<Vec<Dir>, ConfigError> {
        let dir = |(name, value): (&Spanned<std::borrow::Cow<str>>, &Spanned<DeValue>)| {
            let table = value.get_ref().as_table().map(|table| self.table(table, None)).transpose()?;
            let Some((Some(source), own)) = table else {
                let why = format!("write [dir.{}] with source = \"s3://...\" below it", name.get_ref());
                return Err(ConfigError::Malformed(why).at(self.place(name.span().start)));
            };
            Ok(Dir { name: Some(name.get_ref().to_string()), source, own })
        };
        in_written_order(tables).into_iter().map(dir).collect()
    }
}

fn in_written_order<'a, 'i>(
    table: &'a DeTable<'i>,
) -> Vec<(&'a Spanned<std::borrow::Cow<'i, str>>, &'a Spanned<DeValue<'i>>)> {
    let mut entries: Vec<_> = table.iter().collect();
    entries.sort_by_key(|(key, _)| key.span().start);
    entries
}

/// What `-o` would have been given, once for each repeat.
fn texts(name: &str, value: &DeValue) -> Result<Vec<String>, ConfigError> {
    let DeValue::Array(items) = value else { return Ok(vec![scalar(value)?]) };
    let items = items.iter().map(|item| scalar(item.get_ref())).collect::<Result<Vec<_>, _>>()?;
    match super::table::all().find(|opt| opt.name == name) {
        Some(opt) if opt.name == "cache_dir" => {
            Ok(if items.is_empty() { vec!["none".into()] } else { items })
        }
        Some(opt) if opt.value != "PATTERNS" => {
            Err(ConfigError::Value { name: opt.name, reason: "it takes one value, not a list".into() })
        }
        _ => Ok(vec![items.join(":")]),
    }
}

fn scalar(value: &DeValue) -> Result<String, ConfigError> {
    match value {
        DeValue::String(text) => Ok(text.to_string()),
        // As written, so that both 644 and 0o644 are the mode that they look like.
        DeValue::Integer(number) => Ok(number.to_string()),
        DeValue::Float(number) => Ok(number.to_string()),
        DeValue::Boolean(on) => Ok(on.to_string()),
        DeValue::Table(_) => Err(ConfigError::Malformed("the only tables are [dir.NAME]".into())),
        _ => Err(ConfigError::Malformed("expected a string, a number, true or false".into())),
    }
}
