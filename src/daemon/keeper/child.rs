//! The command of `warmfs run`: its user, its environment and its signals.

use std::ffi::{CString, OsString};
use std::io;
use std::os::unix::process::ExitStatusExt;

use anyhow::{Context, ensure};
use nix::sys::signal::{Signal, kill};
use nix::unistd::{self, Gid, Pid, Uid, User};

use super::signals::Signals;
use crate::config::Patterns;
use crate::daemon::process::Inherited;

pub const FORWARDED: [Signal; 6] =
    [Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP, Signal::SIGQUIT, Signal::SIGUSR1, Signal::SIGUSR2];

/// Storage credentials and pointers to them. Not all of `AWS_*`: Batch, Neuron and EFA are set up there.
const CREDENTIALS: &str = "AWS*KEY*:AWS*SECRET*:AWS*TOKEN*:AWS*CREDENTIAL*:AWS*PROFILE:AWS_CONFIG_FILE:\
    AWS_LOGIN_*:AWS_ROLE_*:AWS_SSO_*:AMAZON_*KEY*:BOTO_CONFIG:BOTO_PATH:WARMFS_*PROFILE:*S3_*KEY*:*S3_*SECRET*:*S3_*TOKEN*:\
    S3CMD_CONFIG:MINIO_*KEY*:MINIO_ROOT_*:MC_HOST_*:RCLONE_CONFIG*:B2_*KEY*:R2_*KEY*:GS_*KEY*:AIS_AUTHN_TOKEN*:\
    GOOGLE_APPLICATION_CREDENTIALS:AZURE_STORAGE_*:REDISCLI_AUTH:VALKEYCLI_AUTH:REDIS_PASSWORD:VALKEY_PASSWORD";
/// Their values are removed under any name.
const SECRETS: [&str; 3] = ["AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "WARMFS_SHARED_PASSWORD"];
/// A shorter secret would match ordinary values by chance.
const SHORTEST_TRACED_SECRET: usize = 12;

pub struct Child {
    pub program: OsString,
    pub args: Vec<OsString>,
    pub account: Option<Account>,
}

/// Whom `--user` names.
#[derive(Clone)]
pub struct Account {
    pub uid: Uid,
    pub gid: Gid,
    groups: Vec<Gid>,
    entry: Option<User>,
}

impl Account {
    /// From a name, a uid, or either with `:GID`. A uid needs no entry in the user database.
    pub fn find(text: &str) -> anyhow::Result<Self> {
        ensure!(unistd::geteuid().is_root(), "--user needs root");
        let (user, group) = text.split_once(':').map_or((text, None), |(user, group)| (user, Some(group)));
        let number = user.parse().ok().filter(|uid| *uid != u32::MAX).map(Uid::from_raw);
        let entry = number.map_or_else(|| User::from_name(user), User::from_uid)?;
        let uid =
            number.or(entry.as_ref().map(|entry| entry.uid)).with_context(|| format!("no user '{user}'"))?;
        let gid = match group {
            Some(group) => match group.parse() {
                Ok(gid) => Gid::from_raw(gid),
                Err(_) => {
                    unistd::Group::from_name(group)?.with_context(|| format!("no group '{group}'"))?.gid
                }
            },
            None => entry.as_ref().map_or(Gid::from_raw(uid.as_raw()), |entry| entry.gid),
        };
        let groups = match &entry {
            Some(entry) => unistd::getgrouplist(&CString::new(entry.name.as_str())?, gid)?,
            None => vec![gid],
        };
        Ok(Self { uid, gid, groups, entry })
    }

    fn assume(&self) -> nix::Result<()> {
        unistd::setgroups(&self.groups)?;
        unistd::setgid(self.gid)?;
        unistd::setuid(self.uid)
    }
}

impl Child {
    /// Runs the command to its end, and gives the exit code that a shell would.
    pub(super) async fn run(self, inherited: Inherited, signals: &mut Signals) -> u8 {
        // Otherwise a child of the same user could read the credentials from our /proc/PID/environ.
        _ = nix::sys::prctl::set_dumpable(false);
        match self.supervise(inherited, signals).await {
            Ok(status) => {
                status.code().or(status.signal().map(|signal| 128 + signal)).map_or(1, |code| code as u8)
            }
            Err(error) => {
                crate::daemon::say(format_args!("cannot run {}: {error}", self.program.display()));
                if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 }
            }
        }
    }

    async fn supervise(
        &self,
        inherited: Inherited,
        signals: &mut Signals,
    ) -> io::Result<std::process::ExitStatus> {
        let mut command = tokio::process::Command::new(&self.program);
        command.args(&self.args).env_clear().envs(without_credentials(std::env::vars_os().collect()));
        if let Some(user) = self.account.as_ref().and_then(|account| account.entry.as_ref()) {
            command.env("HOME", &user.dir).env("USER", &user.name).env("LOGNAME", &user.name);
        }
        let account = self.account.clone();
        // SAFETY: the closure makes only system calls, and allocates nothing.
        unsafe {
            command.pre_exec(move || {
                inherited.restore();
                Ok(account.as_ref().map_or(Ok(()), Account::assume)?)
            })
        };
        let mut child = command.spawn()?;
        loop {
            tokio::select! {
                status = child.wait() => return status,
                caught = signals.next() => if let (false, Some(pid)) = (caught.from_terminal, child.id()) {
                    _ = kill(Pid::from_raw(pid.cast_signed()), caught.signal);
                },
            }
        }
    }
}

pub(super) fn without_credentials(mut variables: Vec<(OsString, OsString)>) -> Vec<(OsString, OsString)> {
    let own: Vec<_> = crate::config::secret_variables().collect();
    let credentials = Patterns::new(&format!("{CREDENTIALS}:{}", own.join(":")));
    let secrets = variables.iter().filter(|(name, _)| SECRETS.iter().any(|secret| name == secret));
    let secrets = secrets.filter_map(|(_, value)| value.to_str().map(String::from));
    let secrets: Vec<_> = secrets.filter(|secret| secret.len() >= SHORTEST_TRACED_SECRET).collect();
    variables.retain(|(name, value)| {
        !credentials.matches(&name.to_string_lossy().to_uppercase())
            && !secrets.iter().any(|secret| value.to_string_lossy().contains(secret))
    });
    variables
}
