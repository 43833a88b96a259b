//! Sets of event times.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::EffectWindow;

/// Windows that ascend, and neither overlap nor touch.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "Vec<Bounds>", into = "Vec<Bounds>")]
pub(crate) struct Times(Vec<EffectWindow>);

#[derive(Serialize, Deserialize)]
struct Bounds {
    since: Option<Timestamp>,
    until: Option<Timestamp>,
}

impl From<Vec<Bounds>> for Times {
    fn from(bounds: Vec<Bounds>) -> Self {
        let window = |it: Bounds| EffectWindow::new(it.since, it.until);
        Self(bounds.into_iter().map(window).collect()).or(&Self::default())
    }
}

impl From<Times> for Vec<Bounds> {
    fn from(times: Times) -> Self {
        let bounds = |it: EffectWindow| Bounds {
            since: it.start(),
            until: it.end(),
        };
        times.0.into_iter().map(bounds).collect()
    }
}

impl From<Option<EffectWindow>> for Times {
    fn from(window: Option<EffectWindow>) -> Self {
        Self(Vec::from_iter(window)).or(&Self::default())
    }
}

impl FromIterator<Times> for Times {
    fn from_iter<I: IntoIterator<Item = Times>>(sets: I) -> Self {
        sets.into_iter()
            .fold(Self::default(), |all, set| all.or(&set))
    }
}

impl Times {
    pub(crate) fn since(time: Timestamp) -> Self {
        Some(EffectWindow::since(time)).into()
    }

    pub(crate) fn until(time: Timestamp) -> Self {
        Some(EffectWindow::until(time)).into()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn contains(&self, time: Option<Timestamp>) -> bool {
        self.0.iter().any(|window| window.contains(time))
    }

    /// `None` if it is empty or has no end.
    pub(crate) fn end(&self) -> Option<Timestamp> {
        self.0.last()?.end()
    }

    pub(crate) fn windows(&self) -> &[EffectWindow] {
        &self.0
    }

    pub(crate) fn or(&self, other: &Self) -> Self {
        self.combine(other, |ours, theirs| ours || theirs)
    }

    pub(crate) fn and(&self, other: &Self) -> Self {
        self.combine(other, |ours, theirs| ours && theirs)
    }

    pub(crate) fn without(&self, other: &Self) -> Self {
        self.combine(other, |ours, theirs| ours && !theirs)
    }

    /// Neither set changes between two neighbouring bounds, so only the bounds need a look.
    fn combine(&self, other: &Self, keep: fn(bool, bool) -> bool) -> Self {
        let all = self.0.iter().chain(&other.0);
        let mut bounds: Vec<_> = all.flat_map(|it| [it.start(), it.end()]).collect();
        bounds.sort();
        let (mut windows, mut open) = (Vec::new(), None);
        for bound in bounds {
            if keep(self.contains(bound), other.contains(bound)) {
                open.get_or_insert(bound);
            } else if let Some(since) = open.take() {
                windows.push(EffectWindow::new(since, bound));
            }
        }
        windows.extend(open.map(|since| EffectWindow::new(since, None)));
        Self(windows)
    }
}

impl std::fmt::Display for Times {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let windows: Vec<_> = self.0.iter().map(EffectWindow::to_string).collect();
        f.write_str(&windows.join(" and "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sets_combine_as_their_members_do() {
        let mut random = fastrand::Rng::with_seed(1);
        let at = |second| (second > 0).then(|| Timestamp::from_second(second).unwrap());
        let mut set = || -> Times {
            let mut window = || EffectWindow::new(at(random.i64(0..8)), at(random.i64(0..8)));
            (0..3).map(|_| Times::from(Some(window()))).collect()
        };
        for _ in 0..500 {
            let (a, b) = (set(), set());
            for time in (0..9).map(at) {
                let (in_a, in_b) = (a.contains(time), b.contains(time));
                assert_eq!(a.or(&b).contains(time), in_a || in_b);
                assert_eq!(a.and(&b).contains(time), in_a && in_b);
                assert_eq!(a.without(&b).contains(time), in_a && !in_b);
            }
            assert_eq!(a.without(&b).or(&a.and(&b)), a);
        }
    }
}
