//! Applies a scenario's `[sites]` and `[[site]]` tables: the label, position and agent settings of each site.
//!
//! A later table overrides an earlier one, key by key.

use std::num::{NonZeroU32, NonZeroU64};

use toml::Spanned;
use waypost_config::{Period, Share, Size, WhenFull};
use waypost_mcl::Subscription;

use super::error::Flaw;
use super::limits::{DELAY, LABEL};
use super::mesh::SiteIndex;
use super::scenario::{Scenario, SiteTable};
use super::values::Parsed;
use crate::experiment::{QUEUE, Site};

/// Applies `[sites]` to every site, and then each `[[site]]` to the sites that it names.
pub(super) fn configure(scenario: &Scenario, site_index: &SiteIndex, sites: &mut [Site]) -> Result<(), Flaw> {
    if let Some(table) = &scenario.sites {
        if let Some(name) = &table.get_ref().name {
            return Err(Flaw::of(
                name,
                "[sites] applies to every site, and takes no name; use [[site]] to select sites",
            ));
        }
        apply(table, &(0..sites.len()).collect::<Vec<_>>(), site_index, sites)?;
    }
    for table in &scenario.site {
        let unnamed =
            || Flaw::of(table, "this [[site]] has no name; give one, or use [sites] for every site");
        apply(
            table,
            &site_index.sites(table.get_ref().name.as_ref().ok_or_else(unnamed)?)?,
            site_index,
            sites,
        )?;
    }
    // A scenario says who sends to whom, so its leaves take each other's traffic.
    for spec in sites.iter_mut().map(|site| &mut site.spec).filter(|spec| spec.leaf) {
        let queue = spec.settings.queues.entry(QUEUE.parse().expect("the name is valid")).or_default();
        queue.allow_from.0 = Some(vec!["*".into()]);
    }
    Ok(())
}

fn apply(
    placed: &Spanned<SiteTable>,
    chosen: &[usize],
    site_index: &SiteIndex,
    sites: &mut [Site],
) -> Result<(), Flaw> {
    let table = placed.get_ref();
    let position = match (table.longitude, table.latitude) {
        (None, None) => None,
        (Some(east), Some(north)) if east.abs() <= 180.0 && north.abs() <= 90.0 => Some([east, north]),
        _ => return Err(Flaw::of(placed, "give both a latitude (-90 to 90) and a longitude (-180 to 180)")),
    };
    if table.sync.is_some_and(|Parsed(sync)| sync > DELAY) {
        return Err(Flaw::of(placed, "sync must be at most 7 days"));
    }
    let default_route = table.default_route.as_ref().map(|name| match site_index.sites(name)?[..] {
        [site] => Ok(sites[site].spec.name.clone()),
        _ => Err(Flaw::of(name, "default_route must name exactly one site")),
    });
    let default_route = default_route.transpose()?;
    for &site in chosen {
        let Site { spec, label, position: place } = &mut sites[site];
        if let Some(text) = &table.label {
            *label = text.chars().take(LABEL).collect();
        }
        *place = position.or(*place);
        spec.leaf = table.leaf.unwrap_or(spec.leaf);
        spec.sync = table.sync.map_or(spec.sync, |Parsed(sync)| sync);
        spec.settings.max_bytes = table.max_bytes.map_or(spec.settings.max_bytes, Size::bytes);
        let aging = &mut spec.settings.aging;
        aging.step = table.aging.map_or(aging.step, Period::get);
        aging.share = table.aging_share.map_or(aging.share, Share::get);
        if let Some(name) = &default_route {
            spec.settings.default_route = (*name != spec.name).then(|| name.clone());
        }
        if let Some(patterns) = &table.subscribe {
            let subscription = |text: &String| {
                let text = text.replace("{site}", spec.name.as_str());
                let pattern =
                    text.parse().map_err(|cause| Flaw::of(patterns, format!("{text:?}: {cause}")))?;
                Ok(Subscription::new(QUEUE.parse().expect("the name is valid"), pattern, None))
            };
            spec.settings.subscriptions =
                patterns.get_ref().0.0.iter().map(subscription).collect::<Result<_, _>>()?;
        }
        if let Some(limits) = table.queue.as_ref().map(|queues| &queues.traffic) {
            let queue = spec.settings.queues.entry(QUEUE.parse().expect("the name is valid")).or_default();
            queue.max_messages = limits.max_messages.map(NonZeroU64::get).or(queue.max_messages);
            queue.max_bytes = limits.max_bytes.map(Size::bytes).or(queue.max_bytes);
            queue.max_attempts = limits.max_attempts.map(NonZeroU32::get).or(queue.max_attempts);
            queue.drops_oldest = limits.when_full.map_or(queue.drops_oldest, |it| it == WhenFull::DropOldest);
        }
    }
    Ok(())
}
