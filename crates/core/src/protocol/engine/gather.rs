//! Asks some nodes of a job one question along their tree, and merges the answers on the way up.
//!
//! 1. The asker sends an [`Ask`] to the lowest of the nodes, and each passes it to its children.
//! 2. Each sends its parent a [`Partial`] once its children have, or when its time is up. Every
//!    level has less time than the one above, so a silent node costs only the branch below it.
//! 3. The asker asks that branch again without the silent node, for a few rounds at most.
//!
//! A node thus handles one message for each child, however many nodes there are.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::context::Context;
use super::deadlines::Deadlines;
use super::wire::Message;
use crate::input::Time;
use crate::job::{Endpoint, JobKey};
use crate::notation::IdSet;

const MAX_ROUNDS: u8 = 3;

/// An answer that can be merged on its way up the tree. The feature that gathers it supplies the two
/// messages that carry the question and the merged answers.
pub trait Gatherable: Default {
    type Question: Clone;

    fn merge(&mut self, other: Self);
    fn ask(ask: Ask, question: Self::Question) -> impl Message;
    fn partial(partial: Partial<Self>) -> impl Message;
}

/// The asker's own number for a gather.
pub type Number = u64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Round {
    pub asker: Endpoint,
    pub number: Number,
    pub round: u8,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ask {
    pub round: Round,
    pub brokers: IdSet,
    /// How long the receiver may take.
    pub limit: Duration,
    /// How much less each level below it gets.
    pub margin: Duration,
}

/// The merged answers of one branch.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Partial<T> {
    pub round: Round,
    pub answered: IdSet,
    /// The brokers that were asked, and did not answer in time.
    pub silent: IdSet,
    pub answer: T,
}

pub struct Gathered<T> {
    pub number: Number,
    pub answer: T,
    /// The brokers whose answers are missing.
    pub silent: IdSet,
}

pub struct Gather<T: Gatherable> {
    asking: BTreeMap<Number, Asking<T>>,
    branches: BTreeMap<Round, Branch<T>>,
    timers: Deadlines<Timer>,
    results: VecDeque<Gathered<T>>,
}

/// How long a round may take.
#[derive(Clone, Copy)]
pub struct Patience {
    /// For the messages, down and up the tree.
    pub transit: Duration,
    /// For a node to find its own answer.
    pub work: Duration,
}

/// A gather that this node has begun.
struct Asking<T: Gatherable> {
    job: JobKey,
    brokers: IdSet,
    question: T::Question,
    patience: Patience,
    so_far: Partial<T>,
}

/// This node's part in a round.
struct Branch<T> {
    parent: Endpoint,
    unanswered: BTreeSet<Endpoint>,
    so_far: Partial<T>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Timer {
    Asking(Number),
    Branch(Round),
}

impl<T: Gatherable> Partial<T> {
    fn new(round: Round, answered: IdSet, answer: T) -> Self {
        Self { round, answered, silent: IdSet::default(), answer }
    }

    fn merge(&mut self, other: Self) {
        self.answered.insert_all(&other.answered);
        self.silent.insert_all(&other.silent);
        self.answer.merge(other.answer);
    }
}

impl<T: Gatherable> Asking<T> {
    fn unreached(&self) -> IdSet {
        self.brokers.without(&self.so_far.answered).without(&self.so_far.silent)
    }

    fn root(&self) -> Option<Endpoint> {
        Some(Endpoint { job: self.job, node: self.unreached().first()? })
    }
}

impl<T: Gatherable> Default for Gather<T> {
    fn default() -> Self {
        let (asking, branches, timers, results) = Default::default();
        Self { asking, branches, timers, results }
    }
}

impl Patience {
    /// For a question that nodes answer at once.
    pub const fn within(transit: Duration) -> Self {
        Self { transit, work: Duration::ZERO }
    }
}

impl<T: Gatherable> Gather<T> {
    /// Asks the nodes of `job` that have these broker ranks. The outcome comes from
    /// [`Self::next_result`].
    pub fn begin(
        &mut self,
        cx: &mut Context,
        number: Number,
        job: JobKey,
        brokers: IdSet,
        question: T::Question,
        patience: Patience,
    ) {
        let so_far =
            Partial::new(Round { asker: cx.me, number, round: 0 }, IdSet::default(), T::default());
        self.next_round(cx, Asking { job, brokers, question, patience, so_far });
    }

    pub fn abandon(&mut self, number: Number) {
        self.timers.cancel(Timer::Asking(number));
        self.asking.remove(&number);
    }

    fn next_round(&mut self, cx: &mut Context, mut asking: Asking<T>) {
        asking.so_far.round.round += 1;
        let round = asking.so_far.round;
        match asking.root() {
            Some(root) if round.round <= MAX_ROUNDS => {
                let Patience { transit, work } = asking.patience;
                let margin = transit / (cx.overlay.max_depth() + 2);
                let (brokers, limit) = (asking.unreached(), work + transit - margin);
                let ask = Ask { round, brokers, limit, margin };
                cx.send(root, T::ask(ask, asking.question.clone()));
                self.timers.set(Timer::Asking(round.number), cx.after(work + transit));
                self.asking.insert(round.number, asking);
            }
            _ => {
                self.timers.cancel(Timer::Asking(round.number));
                let Partial { answered, answer, .. } = asking.so_far;
                let silent = asking.brokers.without(&answered);
                self.results.push_back(Gathered { number: round.number, answer, silent });
            }
        }
    }

    /// Passes on a question that this node can answer at once, and adds the node's answer.
    pub fn on_ask(
        &mut self,
        cx: &mut Context,
        from: Endpoint,
        ask: Ask,
        question: T::Question,
        own_answer: T,
    ) {
        let round = ask.round;
        self.pass_on(cx, from, ask, question);
        self.on_own_answer(cx, round, own_answer);
    }

    /// Asks this node's children. The caller must later give the node's answer to
    /// [`Self::on_own_answer`].
    pub fn pass_on(&mut self, cx: &mut Context, from: Endpoint, ask: Ask, question: T::Question) {
        let (round, children) =
            (ask.round, cx.neighbours(&ask.brokers.intersection(&cx.job.nodes)).children);
        let so_far = Partial::new(round, IdSet::default(), T::default());
        let unanswered = children.iter().copied().chain([cx.me]).collect();
        self.timers.set(Timer::Branch(round), cx.after(ask.limit));
        self.branches.insert(round, Branch { parent: from, unanswered, so_far });
        let limit = ask.limit.saturating_sub(ask.margin).max(ask.margin);
        cx.send_to_all(children, T::ask(Ask { limit, ..ask }, question));
    }

    pub fn on_own_answer(&mut self, cx: &mut Context, round: Round, answer: T) {
        if self.branches.contains_key(&round) {
            self.on_partial(cx, cx.me, Partial::new(round, IdSet::one(cx.me.node), answer));
        }
    }

    /// Merges in the answers of a branch. Answers that come after their time is up are dropped.
    pub fn on_partial(&mut self, cx: &mut Context, from: Endpoint, partial: Partial<T>) {
        let round = partial.round;
        if let Some(branch) = self.branches.get_mut(&round)
            && branch.unanswered.remove(&from)
        {
            branch.so_far.merge(partial);
            if branch.unanswered.is_empty() {
                self.close_branch(cx, round);
            }
        } else if let Entry::Occupied(own) = self.asking.entry(round.number)
            && own.get().so_far.round == round
            && own.get().root() == Some(from)
        {
            let mut asking = own.remove();
            asking.so_far.merge(partial);
            self.next_round(cx, asking);
        }
    }

    fn close_branch(&mut self, cx: &mut Context, round: Round) {
        self.timers.cancel(Timer::Branch(round));
        if let Some(Branch { parent, unanswered, mut so_far }) = self.branches.remove(&round) {
            so_far.silent.insert_all(&unanswered.iter().map(|child| child.node).collect());
            cx.send(parent, T::partial(so_far));
        }
    }

    pub fn on_timers(&mut self, cx: &mut Context) {
        while let Some(timer) = self.timers.pop_due(cx.now) {
            match timer {
                Timer::Branch(round) => self.close_branch(cx, round),
                Timer::Asking(number) => {
                    let Some(mut asking) = self.asking.remove(&number) else { continue };
                    if let Some(root) = asking.root() {
                        asking.so_far.silent.insert(root.node);
                    }
                    self.next_round(cx, asking);
                }
            }
        }
    }

    pub fn next_result(&mut self) -> Option<Gathered<T>> {
        self.results.pop_front()
    }

    pub fn deadline(&self) -> Option<Time> {
        self.timers.next()
    }

    pub fn is_idle(&self) -> bool {
        self.asking.is_empty() && self.branches.is_empty()
    }
}
