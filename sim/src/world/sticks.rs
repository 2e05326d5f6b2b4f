//! Simulated sticks, which carry parcels between sites that have no link.
//!
//! A stick is written on one machine. Tests and chaos runs can then read it any number of times, at any later time, and
//! with any of its pages missing.

use bytes::Bytes;
use waypost_mcl::SiteName;
use waypost_mcl::protocol::{Answer, Request};

use super::app::Purpose;
use super::{Node, World};

/// Identifies a stick.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StickNo(usize);

/// The contents of a stick, and the results of reading it.
#[derive(Debug)]
pub struct Stick {
    /// The site that the stick is for.
    pub site: SiteName,
    /// The pages written so far.
    pub pages: Vec<Bytes>,
    /// The number of parcels on those pages.
    pub parcels: u64,
    /// How many times the reading site had no space for a parcel.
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
        self.flush_requests(node);
        stick
    }

    /// Has a machine's application import those pages of a stick for whose number `legible` returns true.
    pub fn import(&mut self, node: Node, stick: StickNo, mut legible: impl FnMut(usize) -> bool) {
        let pages: Vec<_> = (0..self.stick(stick).pages.len()).filter(|&page| legible(page)).collect();
        self.ledger.time_uncounted(&self.sites[node.0].spec.name);
        self.note(node, |_| format!("reads the pages {pages:?} of {stick:?}"));
        for page in pages {
            let request = Request::Import(self.stick(stick).pages[page].clone());
            self.sites[node.0].app.ask(request, Purpose::Stick(stick));
        }
        self.flush_requests(node);
    }

    /// The state of a stick.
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
            answer => self
                .ledger
                .broken(format!("{} gave an unexpected answer about a stick: {answer:?}", site.spec.name)),
        }
    }
}
