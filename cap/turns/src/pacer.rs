//! Deciding when one process may launch on one card.
//!
//! It is start-time fair queueing (Goyal, Vin and Cheng, SIGCOMM 1996), with one process on the card at a time. That makes
//! the time of its kernels its own, however the driver would have mixed them with others.

use crate::{
    Budget, Kernel, MICROSECOND, MILLISECOND, Nanos, Row, SECOND, Terms, Timers, WHOLE,
    budget::stretch,
    credit::Credit,
    lengths::Lengths,
    queue::{Batch, DEPTH, Queue},
    row::{CRITICAL, LONGEST_HOLD, SMALL},
    share::share,
};

/// How far a process may get ahead of one that waits. All get a turn in about twice this.
const LEAD: Nanos = 50 * MILLISECOND;
/// A pod that has reached its limit rests for at least this long, so that the card does not change hands all the time.
const REST: Nanos = 50 * MILLISECOND;
/// No launch waits longer for other processes, whatever their rows say.
const PATIENCE: Nanos = 10 * SECOND;
const POLL: Nanos = MILLISECOND;
/// A waiting process that has not looked for this long is passed over.
const ABSENT: Nanos = 10 * MILLISECOND;
/// Shares are worked out from this much of the past.
const RECENT: Nanos = SECOND;
/// With no other pod seen for this long, or none that asks for anything, a pod with no limit is left alone. It then looks
/// for others this often.
const ALONE: Nanos = 10 * SECOND;
const LOOKOUT: Nanos = 10 * MILLISECOND;
/// A process keeps the card through a short pause, as between a result and the next launch. The first is for one that
/// mostly pauses. It is also how much work is launched between two checks.
const LINGER: [Nanos; 2] = [125 * MICROSECOND, MILLISECOND];
/// A critical process counts as there for this long, since its first request after a lull matters as much as any.
const ON_CALL: Nanos = 3600 * SECOND;
/// Beside a critical process, and for it: the pause that it lingers through, and the work between two checks.
const BRIEF: Nanos = 250 * MICROSECOND;
/// Beside a critical process, the next launch waits until no more than this is left on the card.
const AHEAD: Nanos = 150 * MICROSECOND;
/// The driver's switches make a critical process's work end up to this much later than it expects. So may the work that it
/// has cut in on, of which it allows for this much.
const SWITCHES: Nanos = 400 * MICROSECOND;
const CUT_IN_ON: Nanos = 1500 * MICROSECOND;
/// The longest burst of a small process. It is about one of the driver's time slices.
const BURST: Nanos = 3 * MILLISECOND;
/// A small process is checked at nearly every launch, and timers cost it more than the launch. So it is timed only after
/// this much work.
const UNTIMED_WORK: Nanos = 500 * MICROSECOND;
/// Progress grows at about the pace of the clock. No row is believed that has gone this many times as fast since the boot.
const FASTEST: u64 = 64;
const BUSYNESS: [i64; 2] = [-5 * MILLISECOND as i64, 20 * MILLISECOND as i64];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Launch,
    /// Between the timers of this number. Then call [`Pacer::note_timers`].
    LaunchTimed(usize),
    /// Sleep, and check again.
    Wait(Nanos),
}

pub struct Pacer {
    /// To be shown whenever a check has changed it.
    pub row: Row,
    lengths: Lengths,
    queue: Queue,
    alone_until: Nanos,
    has_turn: bool,
    credit: Credit,
    /// Whether it goes first now, and whether another pod on the card may.
    is_urgent: bool,
    has_critical_neighbour: bool,
    /// The others' work that was on the card when it last went first.
    cut_in_on: Nanos,
    /// When its work is expected to end.
    ends: Nanos,
    /// When it last cut in and kept the card, to see whether it has more work.
    tried_at: Nanos,
    /// Recent work, less the recent pauses that were too long to linger through.
    busyness: i64,
    /// The work since the last such pause.
    burst: Nanos,
    /// Since the last check: the work launched, and the pauses through which it kept the card.
    uncharged: Nanos,
    paused: Nanos,
    /// The work launched since the last timed launch.
    untimed: Nanos,
    /// Since when the present launch has waited, and how long the wait for this turn was.
    held_since: Option<Nanos>,
    waited: Nanos,
    /// When it was last kept from the card, and when by its limit.
    hungry_at: Nanos,
    limited_at: Nanos,
    is_resting: bool,
    /// What it has used since a moment in the recent past, and that moment.
    recent: (i64, Nanos),
}

impl Pacer {
    pub fn new(Terms { pod, guarantee, limit, is_critical }: Terms) -> Self {
        Self {
            row: Row {
                pod,
                guarantee,
                limit,
                flags: if is_critical { CRITICAL } else { 0 },
                ..Default::default()
            },
            lengths: Lengths::new(),
            queue: Queue::default(),
            alone_until: 0,
            has_turn: false,
            credit: Credit::default(),
            is_urgent: false,
            has_critical_neighbour: false,
            cut_in_on: 0,
            ends: 0,
            tried_at: 0,
            busyness: 0,
            burst: Nanos::MAX,
            uncharged: 0,
            paused: 0,
            untimed: 0,
            held_since: None,
            waited: 0,
            hungry_at: 0,
            limited_at: 0,
            is_resting: false,
            recent: (0, 0),
        }
    }

    /// Until then every launch passes, whatever it is.
    pub fn alone_until(&self) -> Nanos {
        self.alone_until
    }

    /// Whether the launch can go with no [check](Self::check), as most do.
    pub fn pass(&mut self, kernel: Kernel, now: Nanos) -> bool {
        if now < self.alone_until {
            return true;
        }
        let Some(length) = self.lengths.get(kernel) else { return false };
        let is_covered = self.ends.max(now) + length + self.linger() + self.doubt() <= self.row.running_until;
        if is_covered && self.held_since.is_none() {
            self.note_pause(now);
            self.note_launch(length);
            return true;
        }
        false
    }

    /// `others` are the rows of the card's other processes.
    pub fn check(
        &mut self,
        kernel: Kernel,
        others: &[Row],
        timers: &impl Timers,
        budget: Budget<'_>,
        now: Nanos,
    ) -> Verdict {
        let others = others
            .iter()
            .filter(|row| row.was_seen_within(if row.is(CRITICAL) { ON_CALL } else { ALONE }, now));
        let (pod, asks) = (self.row.pod, self.row.asks());
        let neighbours = others.clone().filter(move |row| row.pod != pod);
        if self.row.limit == WHOLE && !neighbours.clone().any(|row| asks || row.asks()) {
            return self.leave_alone(now);
        }
        self.has_critical_neighbour = neighbours.clone().any(|row| row.is(CRITICAL));
        if self.held_since.is_none() {
            self.has_turn &= now <= self.row.running_until;
            self.note_pause(now);
        }
        let held_for = now.saturating_sub(*self.held_since.get_or_insert(now));
        if !self.has_turn {
            self.waited = held_for;
        }
        let share = share(&self.row, others.clone().filter(|row| row.was_seen_within(RECENT, now)));
        let quiet_since = others.clone().map(|row| row.running_until).max().unwrap_or(0);
        let interrupted_until = neighbours.map(|row| row.urgent_until).max().unwrap_or(0);
        self.settle(share, timers, budget, [quiet_since, interrupted_until], now);
        let processes =
            1 + others.clone().filter(|row| row.pod == pod && row.was_seen_within(RECENT, now)).count()
                as u64;
        self.is_urgent = self.row.is(CRITICAL) && self.credit.earn(self.row.guarantee / processes, now);
        // Time that it did not want is not saved up.
        let furthest = others.clone().map(|row| row.progress_at_launch).max().unwrap_or(0);
        self.row.progress = self.row.progress.max(furthest.min(FASTEST * now).saturating_sub(2 * LEAD));
        (self.row.seen_at, self.row.waiting_until) = (now, 0);

        let rested_at = budget.paid_at(now) + if self.is_resting { REST } else { 0 };
        self.is_resting = self.row.limit < WHOLE && rested_at > now;
        if self.is_resting {
            self.limited_at = now;
            return self.stand_back(if self.queue.is_empty() { rested_at } else { now + POLL }, now);
        }
        if let Some(until) = self.must_wait_until(others.clone(), now).filter(|_| held_for < PATIENCE) {
            self.row.waiting_until = now + ABSENT;
            return self.stand_back(until.min(now + POLL), now);
        }
        self.has_turn = true;
        let others_end =
            others.filter(|row| row.is_running(now)).map(|row| row.work_ends.min(row.running_until)).max();
        others_end.inspect(|end| self.cut_in(*end, now));
        if self.has_critical_neighbour && !self.is_urgent && self.ends > now + AHEAD {
            self.hold_card(2 * self.linger(), now);
            return Verdict::Wait((self.ends - now - AHEAD).min(2 * BRIEF));
        }
        if self.queue.is_full() {
            self.hold_card(2 * self.linger(), now);
            return Verdict::Wait(POLL.min(self.ends - now) / 2);
        }

        let known = self.lengths.get(kernel);
        let length = known.unwrap_or(DEPTH);
        (self.held_since, self.row.progress_at_launch) = (None, self.row.progress);
        self.note_launch(length);
        self.charge_launches(share, budget, now);
        self.hold_card(2 * self.linger(), now);
        if known.is_some() && self.row.is(SMALL) && self.untimed < UNTIMED_WORK {
            return Verdict::Launch;
        }
        let work = core::mem::take(&mut self.untimed);
        Verdict::LaunchTimed(self.queue.add(Batch {
            kernel,
            length,
            work,
            is_guess: known.is_none(),
            share,
            launched_at: now,
            others_end: others_end.unwrap_or(0),
            ..Default::default()
        }))
    }

    pub fn note_timers(&mut self, mark: usize) {
        self.queue.note_timers(mark);
    }

    fn leave_alone(&mut self, now: Nanos) -> Verdict {
        self.queue.clear();
        (self.alone_until, self.held_since, self.untimed) = (now + LOOKOUT, None, 0);
        if !self.row.was_seen_within(RECENT / 2, now) {
            (self.row.seen_at, self.row.demand) = (now, WHOLE);
        }
        Verdict::Launch
    }

    /// `None` if it is this process's turn.
    fn must_wait_until<'a>(
        &self,
        others: impl Iterator<Item = &'a Row> + Clone,
        now: Nanos,
    ) -> Option<Nanos> {
        if self.is_urgent {
            return None;
        }
        let (progress, lead) = (self.row.progress, if self.has_turn { LEAD } else { 0 });
        // The driver hands the card from one small process to the next with no gap, which we cannot. So such a process
        // waits only for the work of another that has a guarantee and is behind.
        let is_peer = |row: &&Row| self.row.is(SMALL) && row.is(SMALL) && !row.is_urgent(now);
        let is_owed = |row: &&Row| {
            row.guarantee > 0 && row.is_running(now) && row.progress.saturating_add(LEAD) < progress
        };
        let owed_until = others
            .clone()
            .filter(is_peer)
            .filter(is_owed)
            .map(|row| row.work_ends.min(row.running_until))
            .max();
        let others = others.filter(|row| !is_peer(row));
        let mut wanting = others.clone().filter(|row| row.wants_the_card(now));
        let is_ahead = wanting.any(|row| row.progress.saturating_add(lead) < progress);
        // One that uses less than its share need not wait for the card to empty, unless it is its limit that keeps it low.
        let is_modest = now >= self.limited_at + RECENT;
        let cuts_in = |row: &Row| {
            is_modest && !row.is_urgent(now) && progress.saturating_add(LEAD) < row.progress_at_launch
        };
        let in_the_way = others.filter(|row| row.is_running(now) && !cuts_in(row));
        in_the_way
            .map(|row| row.running_until)
            .chain(owed_until.filter(|end| *end > now + LINGER[0]))
            .max()
            .or(is_ahead.then_some(now + POLL))
    }

    /// Its work may have to wait for the others', and it would then seem to pause however busy it is. So now and then it
    /// keeps the card until theirs has ended, and sees how soon it launches again.
    fn cut_in(&mut self, others_end: Nanos, now: Nanos) {
        if self.is_urgent {
            self.cut_in_on = others_end.saturating_sub(now).clamp(self.cut_in_on, CUT_IN_ON);
        } else if now >= self.tried_at + RECENT / 4 {
            (self.tried_at, self.busyness) = (now, self.busyness.max(1));
            self.ends = self.ends.max(others_end);
        }
    }

    fn stand_back(&mut self, until: Nanos, now: Nanos) -> Verdict {
        (self.has_turn, self.hungry_at, self.row.demand) = (false, now, WHOLE);
        if self.ends > now {
            self.hold_card(0, now);
        } else {
            self.row.running_until = self.row.running_until.min(now);
        }
        let until = if self.queue.is_empty() { until } else { until.min(self.ends - LINGER[0]) };
        Verdict::Wait((until - now).min(RECENT / 4))
    }

    /// Work that is overdue may be waiting for a process on another card, which waits for one that we keep from this card.
    fn hold_card(&mut self, beyond_its_work: Nanos, now: Nanos) {
        let is_stalled = self.held_since.is_some() && self.queue.is_overdue(now);
        self.row.work_ends = self.ends;
        self.row.running_until = if is_stalled {
            now
        } else {
            (self.ends + beyond_its_work + self.doubt()).min(now + LONGEST_HOLD)
        };
        self.row.urgent_until =
            if self.is_urgent { self.row.running_until } else { self.row.urgent_until.min(now) };
    }

    fn doubt(&self) -> Nanos {
        if self.is_urgent { SWITCHES + self.cut_in_on } else { 0 }
    }

    fn linger(&self) -> Nanos {
        if self.is_urgent || self.has_critical_neighbour {
            BRIEF
        } else {
            LINGER[usize::from(self.busyness > 0)]
        }
    }

    fn note_pause(&mut self, now: Nanos) {
        self.paused += now.min(self.row.running_until).saturating_sub(self.ends);
        let pause = now.saturating_sub(self.ends);
        if pause > LINGER[0] {
            self.cut_in_on = 0;
            self.busyness = (self.busyness - pause as i64).max(BUSYNESS[0]);
            self.row.flags |=
                if core::mem::take(&mut self.burst) <= BURST && self.row.limit == WHOLE { SMALL } else { 0 };
        }
        self.ends = self.ends.max(now);
    }

    fn note_launch(&mut self, length: Nanos) {
        self.busyness = (self.busyness + length as i64).min(BUSYNESS[1]);
        self.burst = self.burst.saturating_add(length);
        self.row.flags &= if self.burst > BURST { !SMALL } else { !0 };
        self.ends += length;
        self.uncharged += length;
        self.untimed += length;
    }

    /// Charges what has been launched, and corrects the charges for what has finished.
    fn settle(
        &mut self,
        share: u64,
        timers: &impl Timers,
        budget: Budget<'_>,
        [quiet_since, interrupted_until]: [Nanos; 2],
        now: Nanos,
    ) {
        self.charge_launches(share, budget, now);
        while let Some(finished) = self.queue.remove(timers, quiet_since, now) {
            // A kernel that a critical process has interrupted seems longer than it is.
            let is_true = finished.batch.is_guess || interrupted_until <= finished.batch.launched_at;
            finished
                .length
                .filter(|_| is_true)
                .inspect(|length| self.lengths.learn(finished.batch.kernel, *length));
            self.charge(finished.used as i64 - finished.batch.work as i64, finished.batch.share, budget, now);
        }
        self.ends = match self.queue.expected_end(now) {
            Some(end) => (end + self.untimed)
                .max(now + if self.has_critical_neighbour { AHEAD } else { 2 * LINGER[0] }),
            None => self.ends.clamp(now, now + self.untimed),
        };

        let (used, since) = self.recent;
        if now >= since + RECENT {
            let rate = stretch(used.max(0), now - since) as u64;
            self.row.demand = if now < self.hungry_at + RECENT || since == 0 { WHOLE } else { rate };
            self.recent = (0, now);
        }
    }

    /// A pause counts against the others, who could not use it, but not against the limit.
    fn charge_launches(&mut self, share: u64, budget: Budget<'_>, now: Nanos) {
        let [work, paused] = [&mut self.uncharged, &mut self.paused].map(|time| core::mem::take(time) as i64);
        self.row.progress = self.row.progress.saturating_add_signed(stretch(paused, share));
        self.recent.0 += paused;
        self.credit.spend(paused);
        self.charge(work, share, budget, now);
    }

    fn charge(&mut self, used: i64, share: u64, budget: Budget<'_>, now: Nanos) {
        self.row.progress = self.row.progress.saturating_add_signed(stretch(used, share));
        self.recent.0 += used;
        self.credit.spend(used);
        budget.charge(used, self.row.limit, self.waited, now);
    }
}
