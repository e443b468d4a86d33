//! The option table as text for people: in `--help`, man pages and `docs/options.md`.

use super::table::{Opt, SECTIONS, Section, Unset};

const WIDTH: usize = 90;

/// Every option, for the end of `--help`.
pub fn options_help() -> String {
    let mut text = String::from(
        "Options for -o NAME=VALUE,... They have the same names in TOML, and are WARMFS_NAME in the \
         environment.\n",
    );
    for section in SECTIONS {
        text += &format!("\n{}:\n", title(section));
        for opt in section.options {
            let (Unset::Is(default) | Unset::Means(default)) = opt.default;
            text += &format!("  {}\n", usage(opt));
            text += &indented(&format!("{} [default: {default}]", opt.help.replace('`', "")));
        }
    }
    text
}

/// The whole of `docs/options.md`.
pub fn options_markdown() -> String {
    let mut text = String::from(include_str!("reference.md"));
    for section in SECTIONS {
        text += &format!("\n## {}\n\n| Option | Default | Meaning |\n|---|---|---|\n", title(section));
        for opt in section.options {
            let default = match opt.default {
                Unset::Is(value) => format!("`{}`", value.replace(':', "` `")),
                Unset::Means(words) => words.into(),
            };
            text += &format!("| `{}` | {default} | {} |\n", usage(opt).replace('|', "\\|"), opt.help);
        }
    }
    text
}

fn title(section: &Section) -> String {
    format!("{}{}", section.title, if section.daemon_wide { " (whole daemon)" } else { "" })
}

fn usage(opt: &Opt) -> String {
    if opt.value.is_empty() { opt.name.into() } else { format!("{}={}", opt.name, opt.value) }
}

fn indented(paragraph: &str) -> String {
    let mut lines = vec![String::new()];
    for word in paragraph.split(' ') {
        match lines.last_mut() {
            Some(line) if line.len() + word.len() < WIDTH => *line += &format!(" {word}"),
            _ => lines.push(format!(" {word}")),
        }
    }
    lines.iter().map(|line| format!("     {line}\n")).collect()
}
