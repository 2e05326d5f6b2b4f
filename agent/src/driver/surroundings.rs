//! What the core is shown of the machine, when it is asked for the site's health.

use std::cell::{Ref, RefCell};
use std::io;
use std::path::{Path, PathBuf};

use waypost_mcl::health::{Disk, Finding};
use waypost_site::checkup::{self, Stamp};

use super::probe::Probe;
use super::warnings::Warnings;
use crate::core::{Dial, DialFault, Surroundings};

/// What was last seen in the site's folder.
#[derive(Clone, Default)]
struct Folder {
    disk: Option<Disk>,
    /// Whether an agent could start. A config may be large, so it is read again only when it has changed.
    start: Option<(Stamp, Option<Finding>)>,
    findings: Vec<Finding>,
}

impl Folder {
    fn examine(dir: &Path, known_start: Option<(Stamp, Option<Finding>)>) -> Self {
        let stamp = checkup::stamp(dir);
        let start = known_start
            .filter(|(read, _)| *read == stamp)
            .unwrap_or_else(|| (stamp, checkup::start(dir, false)));
        let findings = start.1.iter().cloned().chain(checkup::apply_rules(dir)).collect();
        Self { disk: checkup::disk(dir), start: Some(start), findings }
    }
}

pub(super) struct Machine {
    dir: PathBuf,
    warnings: Warnings,
    troubles: waypost_site::Troubles,
    probe: RefCell<Probe<Folder>>,
    folder: RefCell<Folder>,
}

impl Machine {
    pub(super) fn new(dir: &Path, warnings: Warnings, troubles: waypost_site::Troubles) -> io::Result<Self> {
        Ok(Self {
            // Findings name files, and are read in other folders than the agent's.
            dir: std::path::absolute(dir).unwrap_or_else(|_| dir.into()),
            warnings,
            troubles,
            probe: Probe::new("checkup")?.into(),
            folder: RefCell::default(),
        })
    }

    /// The folder as it is now, or as it last was if the disk is slow to answer.
    fn folder(&self) -> Ref<'_, Folder> {
        let (dir, start) = (self.dir.clone(), self.folder.borrow().start.clone());
        if let Some(folder) = self.probe.borrow_mut().ask(move || Folder::examine(&dir, start)) {
            self.folder.replace(folder);
        }
        self.folder.borrow()
    }
}

impl Surroundings for Machine {
    /// A checkup asks for the findings first, and the disk was measured with them.
    fn disk(&self) -> Option<Disk> {
        let measured = self.folder.borrow().disk;
        measured.or_else(|| self.folder().disk)
    }

    fn findings(&self) -> Vec<Finding> {
        [self.folder().findings.clone(), self.troubles.findings()].concat()
    }

    fn dial_fault(&self, dial: &Dial) -> Option<DialFault> {
        self.warnings.dial_fault(dial)
    }
}
