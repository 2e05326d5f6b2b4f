//! Gives the core the facts about the host that a health check needs: disk space, findings in the site's folder, and
//! why dials have failed.
//!
//! The folder is examined on a worker thread, so that a stalled disk cannot block the core.

use std::cell::{Ref, RefCell};
use std::io;
use std::path::{Path, PathBuf};

use waypost_mcl::health::{Disk, Finding};
use waypost_site::checkup::{self, Fingerprint};

use super::warnings::Warnings;
use super::worker_thread::WorkerThread;
use waypost_core::{Dial, DialFault, Host};

/// The result of the last examination of the site's folder.
#[derive(Clone, Default)]
struct Folder {
    disk: Option<Disk>,
    /// Whether an agent could start, with the fingerprint of the files that were checked. A config may be large, so it
    /// is read again only when the fingerprint changes.
    start: Option<(Fingerprint, Option<Finding>)>,
    findings: Vec<Finding>,
}

impl Folder {
    fn examine(dir: &Path, known_start: Option<(Fingerprint, Option<Finding>)>) -> Self {
        let fingerprint = checkup::fingerprint(dir);
        let start = known_start
            .filter(|(read, _)| *read == fingerprint)
            .unwrap_or_else(|| (fingerprint, checkup::check_startup(dir, false)));
        let findings = start.1.iter().cloned().chain(checkup::apply_rules(dir)).collect();
        Self { disk: checkup::disk(dir), start: Some(start), findings }
    }
}

pub(super) struct Machine {
    dir: PathBuf,
    warnings: Warnings,
    troubles: waypost_site::Troubles,
    worker: RefCell<WorkerThread<Folder>>,
    folder: RefCell<Folder>,
}

impl Machine {
    pub(super) fn new(dir: &Path, warnings: Warnings, troubles: waypost_site::Troubles) -> io::Result<Self> {
        Ok(Self {
            // Findings name files, and their readers may have a different working directory from the agent.
            dir: std::path::absolute(dir).unwrap_or_else(|_| dir.into()),
            warnings,
            troubles,
            worker: WorkerThread::new("checkup")?.into(),
            folder: RefCell::default(),
        })
    }

    /// Examines the folder. If the disk is slow to answer, returns the previous result.
    fn folder(&self) -> Ref<'_, Folder> {
        let (dir, start) = (self.dir.clone(), self.folder.borrow().start.clone());
        if let Some(folder) = self.worker.borrow_mut().ask(move || Folder::examine(&dir, start)) {
            self.folder.replace(folder);
        }
        self.folder.borrow()
    }
}

impl Host for Machine {
    /// Reuses the last measurement, because a checkup has just made one by asking for the findings.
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
