//! The sites and links of an experiment, in the form that the report's map draws.

use serde::Serialize;

use super::limits::{LABEL_CHARS, clip};
use crate::experiment::{self, Experiment, Schedule};

#[derive(PartialEq, Serialize)]
pub(super) struct Mesh {
    sites: Vec<Site>,
    links: Vec<Link>,
}

#[derive(PartialEq, Serialize)]
struct Site {
    name: String,
    label: String,
    position: Option<[f64; 2]>,
}

#[derive(PartialEq, Serialize)]
struct Link {
    ends: [usize; 2],
    /// The delay in seconds and the rate in bytes a second, or `None` if contacts or directions differ in them.
    line: Option<[f64; 2]>,
    timetabled: bool,
}

impl Mesh {
    pub(super) fn new(experiment: &Experiment) -> Self {
        Self {
            sites: experiment.sites.iter().map(Site::new).collect(),
            links: experiment.links.iter().map(Link::new).collect(),
        }
    }

    pub(super) fn site_label(&self, site: usize) -> &str {
        &self.sites[site].label
    }

    pub(super) fn link_label(&self, link: usize) -> String {
        self.links[link].ends.map(|end| self.site_label(end)).join(" – ")
    }
}

impl Site {
    fn new(site: &experiment::Site) -> Self {
        let name = site.spec.name.to_string();
        let label = match site.label.trim() {
            "" => name.clone(),
            label => clip(label, LABEL_CHARS),
        };
        let position = site.position.filter(|degrees| degrees.iter().all(|degree| degree.is_finite()));
        Self { name, label, position }
    }
}

impl Link {
    fn new(link: &experiment::Link) -> Self {
        let line = match &link.schedule {
            Schedule::Contacts(contacts) => {
                let mut lines = contacts.iter().flat_map(|contact| contact.lines);
                lines.next().filter(|first| lines.all(|line| line == *first))
            }
            Schedule::Always | Schedule::Weekly(_) => Some(link.line),
        };
        Self {
            ends: link.ends,
            line: line.map(|line| [line.delay.as_secs_f64(), line.rate]),
            timetabled: link.schedule != Schedule::Always,
        }
    }
}
