//! Formats durations for users to read.

use std::time::Duration;

/// Formats a duration in at most two adjacent units, such as `2h 14m`.
pub(crate) fn roughly(time: Duration) -> String {
    let (days, rest) = (time.as_secs() / 86_400, time.as_secs() % 86_400);
    let parts = [(days, 'd'), (rest / 3600, 'h'), (rest / 60 % 60, 'm'), (rest % 60, 's')];
    let largest = parts.iter().position(|&(count, _)| count > 0).unwrap_or(parts.len() - 1);
    let shown =
        parts[largest..].iter().take(2).enumerate().filter(|&(nth, &(count, _))| nth == 0 || count > 0);
    Vec::from_iter(shown.map(|(_, (count, unit))| format!("{count}{unit}"))).join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn duration_has_at_most_two_units() {
        let texts = [0, 59, 3600, 3661, 90_061, 86_460].map(|seconds| roughly(Duration::from_secs(seconds)));
        assert_eq!(texts, ["0s", "59s", "1h", "1h 1m", "1d 1h", "1d"]);
    }
}
