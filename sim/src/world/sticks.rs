//! Sticks: written at one machine, and read at any time after, whole or not.

use bytes::Bytes;
use waypost_mcl::SiteName;
use waypost_mcl::protocol::{Answer, Request};

use super::app::Purpose;
use super::{Node, World};

/// Names a stick.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StickNo(usize);

/// What has been written on one, and what has come of reading it.
#[derive(Debug)]
pub struct Stick {
    /// The site that it is for.
    pub site: SiteName,
    /// Its pages so far.
    pub pages: Vec<Bytes>,
    /// The parcels on them.
    pub parcels: u64,
    /// How many times a parcel found no room.
    pub no_room: u64,
}

impl World {
    /// Has a machine's application start to write a stick for a site.
    pub fn export(&mut self, node: Node, site: &SiteName) -> StickNo {
        let stick = StickNo(self.sticks.len());
        self.note(node, |_| format!("writes {stick:?} for {site}"));
        self.sticks.push(Stick { site: site.clone(), pages: Vec::new(), parcels: 0, no_room: 0 });
        let request = Request::Export { site: site.clone(), from: Bytes::new() };
        self.sites[node.0].app.ask(request, Purpose::Stick(stick));
        self.speak(node);
        stick
    }

    /// Has it hand in those of a stick's pages that are `legible`, by their numbers.
    pub fn import(&mut self, node: Node, stick: StickNo, mut legible: impl FnMut(usize) -> bool) {
        let pages: Vec<_> = (0..self.stick(stick).pages.len()).filter(|&page| legible(page)).collect();
        self.ledger.time_uncounted(&self.sites[node.0].spec.name);
        self.note(node, |_| format!("reads the pages {pages:?} of {stick:?}"));
        for page in pages {
            let request = Request::Import(self.stick(stick).pages[page].clone());
            self.sites[node.0].app.ask(request, Purpose::Stick(stick));
        }
        self.speak(node);
    }

    /// One stick.
    pub fn stick(&self, stick: StickNo) -> &Stick {
        &self.sticks[stick.0]
    }

    pub(super) fn stick_answered(&mut self, node: Node, number: StickNo, answer: Answer) {
        let (site, stick) = (&mut self.sites[node.0], &mut self.sticks[number.0]);
        match answer {
            Answer::Exported { page, parcels, rest, .. } => {
                stick.pages.push(page);
                stick.parcels += parcels;
                if let Some(from) = rest {
                    site.app.ask(Request::Export { site: stick.site.clone(), from }, Purpose::Stick(number));
                }
            }
            Answer::Imported { no_room, .. } => {
                stick.no_room += no_room;
                self.ledger.time_uncounted(&site.spec.name);
                self.ledger.map_changed();
            }
            answer => self.ledger.broken(format!("{} answered {answer:?} about a stick", site.spec.name)),
        }
    }
}
