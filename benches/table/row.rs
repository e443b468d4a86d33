//! Rows, their targets, and how they print.

use crate::bare::Prototype;
use crate::peers::Peer;
use crate::sheet::Sheet;

pub const HEADER: &str = "| Row | Work | warmfs | Against | Ratio | Target | Result | Baseline | `restart=off` | \
                          Peak/heap, MiB |\n|---|---|---|---|---|---|---|---|---|---|";

pub const WARMFS: &str = "warmfs";
pub const BASELINE: &str = "baseline";
pub const RESTART_OFF: &str = "restart=off";
pub const LOCAL: &str = "local";
pub const S5CMD: &str = "s5cmd";

/// Columns of which the fastest counts.
pub type Columns = &'static [&'static str];

pub const PEERS: Columns =
    &[Peer::Rclone.name(), Peer::S3fs.name(), Peer::Mountpoint.name(), Peer::Juicefs.name()];

pub enum Target {
    /// warmfs has at least this multiple of the columns' speed.
    Speed(f64, Columns),
    /// warmfs takes at most this multiple of the columns' time.
    Time(f64, Columns),
    /// The column of this name, which is also its unit, is at most or at least this.
    AtMost(f64, &'static str),
    AtLeast(f64, &'static str),
    /// No target; the columns are shown if they were measured.
    Beside(Columns),
}

pub struct Row {
    pub name: &'static str,
    pub work: &'static str,
    pub targets: &'static [Target],
    is_extra: bool,
}

pub fn verdict(met: bool) -> &'static str {
    if met { "met" } else { "**missed**" }
}

/// Three significant digits, or a whole number.
fn figure(value: f64) -> String {
    let decimals = if value.fract() == 0.0 { 0.0 } else { (2.0 - value.log10().floor()).clamp(0.0, 6.0) };
    format!("{value:.*}", decimals as usize)
}

impl Row {
    pub const fn main(name: &'static str, work: &'static str, targets: &'static [Target]) -> Self {
        Self { name, work, targets, is_extra: false }
    }

    pub const fn extra(name: &'static str, work: &'static str, targets: &'static [Target]) -> Self {
        Self { name, work, targets, is_extra: true }
    }

    pub fn set(&self) -> &'static str {
        if self.is_extra { "extra" } else { "main" }
    }

    /// One line for each target.
    pub fn markdown(&self, sheet: &Sheet, failed: bool) -> String {
        let (mut lines, mut last) = (String::new(), String::new());
        let own = self.targets.iter().filter_map(|target| self.cells(WARMFS, target, sheet));
        for [own, against, ratio, goal, result] in own.chain(self.prototypes_cells(sheet)) {
            let result = if failed { "**failed**" } else { &result };
            let own = if std::mem::replace(&mut last, own.clone()) == own { "" } else { &own };
            let middle = format!("{own} | {against} | {ratio} | {goal} | {result}");
            lines += &if lines.is_empty() {
                let memory = sheet.memory(self.name).map(|used| format!("{}/{}", used.peak, used.heap));
                let [baseline, off] = [BASELINE, RESTART_OFF].map(|other| self.against_itself(other, sheet));
                format!(
                    "| `{}` | {} | {middle} | {baseline} | {off} | {} |\n",
                    self.name,
                    self.work,
                    memory.unwrap_or_default()
                )
            } else {
                format!("||| {middle} ||||\n")
            };
        }
        lines
    }

    /// warmfs's time over that of another warmfs, and the least and the most that their samples allow. Where each
    /// alternated with the local disk, its times are first divided by the disk's, which takes out the machine's drift.
    fn against_itself(&self, other: &str, sheet: &Sheet) -> String {
        let of = |column| sheet.median(self.name, column).zip(sheet.spread(self.name, column));
        let Some(((own, ours), (theirs, spread))) = of(WARMFS).zip(of(other)) else { return String::new() };
        let disks = sheet.median(self.name, LOCAL).zip(sheet.median(self.name, &format!("{other} {LOCAL}")));
        let drift = disks.map_or(1.0, |(beside_own, beside_theirs)| beside_own / beside_theirs);
        let [ratio, least, most] = [own / theirs, ours.0 / spread.1, ours.1 / spread.0].map(|it| it / drift);
        format!("{ratio:.2} ({least:.2}-{most:.2})")
    }

    /// How the prototypes that were measured fare against the first target.
    fn prototypes_cells(&self, sheet: &Sheet) -> impl Iterator<Item = [String; 5]> {
        Prototype::SHOWN.map(Prototype::column).into_iter().filter_map(|column| {
            sheet.median(self.name, column)?;
            let [own, _, ratio, _, result] = self.cells(column, self.targets.first()?, sheet)?;
            let result = format!("*{}*", result.trim_matches('*'));
            Some([format!("*{column}* {own}"), String::new(), ratio, String::new(), result])
        })
    }

    fn cells(&self, subject: &str, target: &Target, sheet: &Sheet) -> Option<[String; 5]> {
        let median = |column: &str| sheet.median(self.name, column);
        let with_spread = |column: &str, unit: &str| {
            let (median, (least, most)) = median(column).zip(sheet.spread(self.name, column))?;
            let spread =
                if least < most { format!(" ({}-{})", figure(least), figure(most)) } else { String::new() };
            Some(format!("{} {unit}{spread}", figure(median)))
        };
        let result = |met: Option<bool>| met.map_or("not run", verdict).to_owned();
        let columns = match *target {
            Target::Speed(_, columns) | Target::Time(_, columns) | Target::Beside(columns) => columns,
            Target::AtMost(bound, unit) | Target::AtLeast(bound, unit) => {
                let is_most = matches!(target, Target::AtMost(..));
                let met = median(unit).map(|value| if is_most { value <= bound } else { value >= bound });
                let shown = |other| Some(format!("{other} {}", figure(median(&format!("{other} {unit}"))?)));
                let others: Vec<_> = [BASELINE, RESTART_OFF].into_iter().filter_map(shown).collect();
                let goal = format!("at {} {bound}", if is_most { "most" } else { "least" });
                let own = with_spread(unit, unit).unwrap_or_default();
                return Some([own, others.join(", "), String::new(), goal, result(met)]);
            }
        };
        let mut others: Vec<_> =
            columns.iter().filter_map(|column| Some((median(column)?, column))).collect();
        others.sort_by(|a, b| a.0.total_cmp(&b.0));
        let speed = median(subject).zip(others.first()).map(|(own, (best, _))| best / own);
        let (ratio, goal, result) = match *target {
            Target::Speed(least, _) => {
                (speed, format!("at least {least}x"), result(speed.map(|x| x >= least)))
            }
            Target::Time(most, _) => {
                let time = speed.map(f64::recip);
                (time, format!("at most {most}x the time"), result(time.map(|x| x <= most)))
            }
            _ => (Some(speed?), String::new(), String::new()),
        };
        let others: Vec<_> = others
            .iter()
            .map(|(_, column)| format!("{column} {}", with_spread(column, "s").unwrap_or_default()))
            .collect();
        Some([
            with_spread(subject, "s").unwrap_or_default(),
            others.join(", "),
            ratio.map(|ratio| format!("{}x", figure(ratio))).unwrap_or_default(),
            goal,
            result,
        ])
    }
}
