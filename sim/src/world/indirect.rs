//! Sending through a rule or a list of sites, instead of naming the queue and sites directly.
//!
//! Only the batch that the agent sees is rewritten. The ledger keeps the intended recipients and options, so it checks
//! that the agent resolves the rule or list correctly.

use waypost_mcl::protocol::{Admin, Batch, Request};
use waypost_mcl::{Address, ListName, Recipients, SiteName};

use super::app::Purpose;
use super::{Node, World};

fn list_of(sites: &[SiteName]) -> ListName {
    let names = Vec::from_iter(sites.iter().map(SiteName::as_str));
    names.join("-").parse().expect("the name is valid")
}

impl World {
    /// Has applications send through their site's rules wherever one fits, and name several sites by a list.
    pub(crate) fn send_indirectly(&mut self) {
        self.is_indirect = true;
    }

    /// Rewrites a batch into an equivalent one that uses a rule or a list. A list that it needs is set on the agent
    /// first.
    pub(super) fn indirect(&mut self, node: Node, mut batch: Batch) -> Batch {
        let site = &mut self.sites[node.0];
        match &batch.to {
            _ if !self.is_indirect => {}
            Recipients::Sites(queue, sites) => {
                site.app.ask(Request::Admin(Admin::SetList(list_of(sites), sites.clone())), Purpose::List);
                batch.to = Recipients::List(queue.clone(), list_of(sites));
            }
            Recipients::One(to) => {
                let rule = site.spec.settings.rules.iter().find(|rule| {
                    rule.queue.as_ref() == Some(to.queue()) && rule.options.priority == batch.options.priority
                });
                if let Some(queue) = rule.and_then(|rule| rule.pattern.strip_suffix("@*")?.parse().ok()) {
                    (batch.to, batch.options.priority) =
                        (Address::new(queue, to.site().cloned()).into(), None);
                }
            }
            _ => {}
        }
        batch
    }
}
