//! What commands may ask of the daemon as a whole.

use std::fs::File;
use std::os::fd::AsFd;
use std::sync::Arc;

use anyhow::{Context, anyhow};
use async_trait::async_trait;
use parking_lot::Mutex;

use super::link::Link;
use crate::config::{MountPlan, Settings};
use crate::control::{History, Host, Steward};
use crate::daemon::logging;
use crate::daemon::protocol::Word;
use crate::handover::{Handover, Table, Tag, missing};

/// As JSON, so that a later release can give its new options their defaults.
const PLAN: Table<(), String> = Table::new(Tag::Plan);

pub struct Stewardship {
    link: Arc<Link>,
    handover: Handover,
    plan: Mutex<MountPlan>,
}

impl Stewardship {
    pub fn new(link: &Arc<Link>, handover: &Handover, plan: &MountPlan) -> anyhow::Result<Arc<Self>> {
        handover.put(PLAN, &(), &serde_json::to_string(plan)?);
        Ok(Arc::new(Self { link: link.clone(), handover: handover.clone(), plan: plan.clone().into() }))
    }

    /// As the last server had it.
    pub fn inherited_plan(handover: &Handover) -> anyhow::Result<MountPlan> {
        Ok(serde_json::from_str(&handover.take_one(PLAN)?.ok_or_else(|| missing("options"))?)?)
    }
}

#[async_trait]
impl Steward for Stewardship {
    fn history(&self) -> History {
        self.link.history.borrow().clone()
    }

    async fn upgrade(&self, number: u64, program: File) -> anyhow::Result<()> {
        let mut history = self.link.history.subscribe();
        loop {
            let History { last_upgrade, upgrade_failure, .. } = history.borrow_and_update().clone();
            if last_upgrade == Some(number) {
                return upgrade_failure
                    .map_or(Ok(()), |cause| Err(anyhow!("the old binary carries on: {cause}")));
            }
            self.link.tell(&Word::Upgrade(number), Some(program.as_fd()));
            history.changed().await.context("the keeper has gone")?;
        }
    }

    fn set(&self, host: &Host, settings: &Settings) -> anyhow::Result<()> {
        let plan = &mut *self.plan.lock();
        let changed = plan.changed(settings)?;
        self.handover.put(PLAN, &(), &serde_json::to_string(&changed)?);
        logging::set_level(changed.daemon.log_level);
        host.cache.set_limits(&changed.daemon);
        host.mounts
            .iter()
            .zip(&changed.mounts)
            .for_each(|(served, spec)| served.fs.set_limits(&spec.options));
        *plan = changed;
        Ok(())
    }
}
