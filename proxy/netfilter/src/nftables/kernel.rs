//! Transactions on our table, and listings of it. The numbers are those of <linux/netfilter/nf_tables.h>.

use std::io;

use keelson_dataplane::Family;

use super::chains::{Chain, Rule};
use super::elements::{Part, RawElement, Set};
use super::expression::{Assembler, Verdict, write_value, write_verdict};
use crate::netlink::{Attributes, DUMP, Socket, Writer, family_number};

#[derive(Clone, Copy)]
pub(super) struct TableId {
    pub(super) family: Family,
    pub(super) name: &'static str,
}

const CREATE: u16 = libc::NLM_F_CREATE as u16;
const APPEND: u16 = libc::NLM_F_APPEND as u16;
/// Every message names its table first.
const OF_TABLE: u16 = 1;
const LIST_ITEM: u16 = 1;
const CHAIN_NAME: u16 = 3;
const CHAIN_HOOK: u16 = 4;
const CHAIN_TYPE: u16 = 7;
const RULE_CHAIN: u16 = 2;
const RULE_EXPRESSIONS: u16 = 4;
const RULE_USER_DATA: u16 = 7;
const SET_NAME: u16 = 2;
const SET_FLAGS: u16 = 3;
const SET_KEY_TYPE: u16 = 4;
const SET_KEY_LENGTH: u16 = 5;
const SET_DATA_TYPE: u16 = 6;
const SET_DATA_LENGTH: u16 = 7;
const SET_DESCRIPTION: u16 = 9;
const SET_ID: u16 = 10;
const SET_CONCATENATED: i32 = 0x80;
const DESCRIPTION_FIELDS: u16 = 2;
const ELEMENTS: u16 = 3;
const ELEMENT_KEY: u16 = 1;
const ELEMENT_DATA: u16 = 2;
const ELEMENT_KEY_END: u16 = 10;
const GENERATION_ID: u16 = 1;
/// Keeps a message's list of elements under an attribute's 64 KiB.
const ELEMENTS_PER_MESSAGE: usize = 256;

fn kind(operation: i32) -> u16 {
    (libc::NFNL_SUBSYS_NFTABLES << 8 | operation) as u16
}

/// Takes effect whole or not at all.
pub(super) struct Transaction {
    writer: Writer,
    table: TableId,
    is_empty: bool,
}

impl Transaction {
    pub(super) fn new(table: TableId) -> Self {
        let mut writer = Writer::default();
        writer.message(libc::NFNL_MSG_BATCH_BEGIN as u16, 0, 0, |_| {});
        Self { writer, table, is_empty: true }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.is_empty
    }

    fn push(&mut self, operation: i32, flags: u16, attributes: impl FnOnce(&mut Writer) -> &mut Writer) {
        self.is_empty = false;
        let (family, name) = (family_number(self.table.family), self.table.name);
        self.writer.message(kind(operation), flags, family, |message| _ = attributes(message.text(OF_TABLE, name)));
    }

    pub(super) fn add_table(&mut self) {
        self.push(libc::NFT_MSG_NEWTABLE, CREATE, |table| table);
    }

    /// Adds it first, so that it need not exist.
    pub(super) fn delete_table(&mut self) {
        self.add_table();
        self.push(libc::NFT_MSG_DELTABLE, 0, |table| table);
    }

    pub(super) fn delete_all_rules(&mut self) {
        self.push(libc::NFT_MSG_DELRULE, 0, |rules| rules);
    }

    /// A chain may refer to those before it.
    pub(super) fn add_chain(&mut self, Chain { name, hook, rules }: &Chain) {
        self.push(libc::NFT_MSG_NEWCHAIN, CREATE, |chain| {
            if let Some(hook) = hook {
                chain.nest(CHAIN_HOOK, |inner| inner.u32(1, hook.number as u32).u32(2, hook.priority as u32));
                chain.text(CHAIN_TYPE, hook.kind);
            }
            chain.text(CHAIN_NAME, name)
        });
        rules.iter().for_each(|rule| self.add_rule(name, rule));
    }

    fn add_rule(&mut self, chain: &str, Rule { comment, steps }: &Rule) {
        let family = self.table.family;
        // The form in which `nft` keeps a comment.
        let comment = [&[0, comment.len() as u8 + 1], comment.as_bytes(), &[0]].concat();
        self.push(libc::NFT_MSG_NEWRULE, CREATE | APPEND, |rule| {
            rule.text(RULE_CHAIN, chain).bytes(RULE_USER_DATA, &comment).nest(RULE_EXPRESSIONS, |writer| {
                let mut assembler = Assembler { writer, family };
                steps.iter().for_each(|step| assembler.step(step));
                assembler.writer
            })
        });
    }

    pub(super) fn delete_chain(&mut self, name: &str) {
        self.push(libc::NFT_MSG_DELCHAIN, 0, |chain| chain.text(CHAIN_NAME, name));
    }

    pub(super) fn add_set(&mut self, set: Set) {
        let family = self.table.family;
        let backend = Some(concatenation(family, &[Part::Address, Part::Port]));
        let (flags, data) = match set {
            Set::Frontends | Set::Sticky => (libc::NFT_SET_MAP, Some((libc::NFT_DATA_VERDICT, 0))),
            Set::Backends => (libc::NFT_SET_MAP, backend),
            Set::Affinity => (libc::NFT_SET_MAP | libc::NFT_SET_TIMEOUT | libc::NFT_SET_EVAL, backend),
            Set::SourceRanges => (libc::NFT_SET_INTERVAL | SET_CONCATENATED, None),
            Set::Hairpin => (0, None),
        };
        let (key_type, key_length) = concatenation(family, set.key());
        self.push(libc::NFT_MSG_NEWSET, CREATE, |message| {
            message.text(SET_NAME, set.name()).u32(SET_ID, set as u32 + 1).u32(SET_FLAGS, flags as u32);
            if let Some((data_type, length)) = data {
                message.u32(SET_DATA_TYPE, data_type).u32(SET_DATA_LENGTH, length);
            }
            if flags & SET_CONCATENATED != 0 {
                let lengths = set.key().iter().map(|part| type_and_length(family, *part).1);
                message.nest(SET_DESCRIPTION, |description| {
                    description.nest(DESCRIPTION_FIELDS, |fields| {
                        lengths.fold(fields, |fields, length| fields.nest(LIST_ITEM, |field| field.u32(1, length)))
                    })
                });
            }
            message.u32(SET_KEY_TYPE, key_type).u32(SET_KEY_LENGTH, key_length)
        });
    }

    pub(super) fn add_elements(&mut self, set: Set, elements: impl Iterator<Item = RawElement>) {
        self.elements(libc::NFT_MSG_NEWSETELEM, CREATE, set, elements);
    }

    pub(super) fn delete_elements(&mut self, set: Set, elements: impl Iterator<Item = RawElement>) {
        let keys = elements.map(|element| RawElement { value: None, verdict: None, ..element });
        self.elements(libc::NFT_MSG_DELSETELEM, 0, set, keys);
    }

    fn elements(&mut self, operation: i32, flags: u16, set: Set, elements: impl Iterator<Item = RawElement>) {
        let mut elements = elements.peekable();
        while elements.peek().is_some() {
            let some = elements.by_ref().take(ELEMENTS_PER_MESSAGE);
            self.push(operation, flags, |message| {
                message.text(SET_NAME, set.name());
                message.nest(ELEMENTS, |list| some.fold(list, |list, element| write_element(list, &element)))
            });
        }
    }

    pub(super) fn commit(mut self, socket: &mut Socket) -> io::Result<()> {
        self.writer.message(libc::NFNL_MSG_BATCH_END as u16, 0, 0, |_| {});
        socket.exchange(&self.writer, &mut |_| {})
    }
}

/// The kernel ignores types: they are `nft`'s, and let it print the elements.
fn type_and_length(family: Family, part: Part) -> (u32, u32) {
    match (part, family) {
        (Part::Address, Family::V4) => (7, 4),
        (Part::Address, Family::V6) => (8, 16),
        (Part::Protocol, _) => (12, 1),
        (Part::Port, _) => (13, 2),
        (Part::Slot, _) => (19, 4),
    }
}

fn concatenation(family: Family, parts: &[Part]) -> (u32, u32) {
    let parts = parts.iter().map(|part| type_and_length(family, *part));
    parts.fold((0, 0), |(types, total), (kind, length)| (types << 6 | kind, total + length.next_multiple_of(4)))
}

fn write_element<'a>(list: &'a mut Writer, element: &RawElement) -> &'a mut Writer {
    list.nest(LIST_ITEM, |item| {
        for (kind, bytes) in [(ELEMENT_KEY_END, &element.key_end), (ELEMENT_DATA, &element.value)] {
            if let Some(bytes) = bytes {
                write_value(item, kind, bytes);
            }
        }
        if let Some(verdict) = &element.verdict {
            write_verdict(item, ELEMENT_DATA, verdict);
        }
        write_value(item, ELEMENT_KEY, &element.key)
    })
}

fn read_element(item: Attributes) -> Option<RawElement> {
    let value = |kind| Some(item.get(kind)?.get(1)?.0.to_vec());
    let verdict = item.get(ELEMENT_DATA).and_then(|data| {
        let verdict = data.get(2)?;
        let chain = verdict.text(2)?.to_owned();
        let is_jump = i32::from_be_bytes(verdict.array(1)?) == libc::NFT_JUMP;
        Some(if is_jump { Verdict::Jump(chain) } else { Verdict::Goto(chain) })
    });
    Some(RawElement { key: value(ELEMENT_KEY)?, key_end: value(ELEMENT_KEY_END), value: value(ELEMENT_DATA), verdict })
}

/// A number that every nftables transaction in this network namespace raises by one, whoever makes it.
pub(crate) fn generation(socket: &mut Socket) -> io::Result<u32> {
    let (mut request, mut generation) = (Writer::default(), None);
    request.message(kind(libc::NFT_MSG_GETGEN), 0, 0, |_| {});
    socket.exchange(&request, &mut |answer| generation = answer.array(GENERATION_ID))?;
    generation.map(u32::from_be_bytes).ok_or(io::ErrorKind::InvalidData.into())
}

/// Asks for the one chain, so the answer is quick however large the table.
pub(crate) fn has_chain(socket: &mut Socket, family: Family, table: &str, chain: &str) -> bool {
    let mut request = Writer::default();
    request.message(kind(libc::NFT_MSG_GETCHAIN), 0, family_number(family), |message| {
        message.text(OF_TABLE, table).text(CHAIN_NAME, chain);
    });
    socket.exchange(&request, &mut |_| {}).is_ok()
}

pub(crate) fn delete_table(socket: &mut Socket, family: Family, name: &'static str) -> io::Result<()> {
    let mut transaction = Transaction::new(TableId { family, name });
    transaction.delete_table();
    transaction.commit(socket)
}

/// Reads our table. What does not exist is empty.
pub(super) struct Reader<'a> {
    pub(super) socket: &'a mut Socket,
    pub(super) table: TableId,
}

impl Reader<'_> {
    pub(super) fn chains(&mut self) -> io::Result<Vec<String>> {
        self.list(libc::NFT_MSG_GETCHAIN, None, |chain, found| found.extend(chain.text(CHAIN_NAME).map(Into::into)))
    }

    /// Each rule's chain and comment.
    pub(super) fn rules(&mut self) -> io::Result<Vec<(String, String)>> {
        self.list(libc::NFT_MSG_GETRULE, None, |rule, found| {
            let comment = rule.get(RULE_USER_DATA).and_then(|data| data.0.get(2..)?.strip_suffix(&[0]));
            let comment = String::from_utf8_lossy(comment.unwrap_or(b"a rule of another program"));
            found.extend(rule.text(RULE_CHAIN).map(|chain| (chain.into(), comment.into())));
        })
    }

    pub(super) fn elements(&mut self, set: Set) -> io::Result<Vec<RawElement>> {
        self.list(libc::NFT_MSG_GETSETELEM, Some(set), |message, found| {
            let items = message.get(ELEMENTS).into_iter().flat_map(Attributes::iter);
            found.extend(items.filter_map(|(_, item)| read_element(item)));
        })
    }

    pub(super) fn contains(&mut self, set: Set, key: Vec<u8>) -> io::Result<bool> {
        let element = RawElement { key, ..RawElement::default() };
        let mut request = Writer::default();
        request.message(kind(libc::NFT_MSG_GETSETELEM), 0, family_number(self.table.family), |message| {
            message.text(OF_TABLE, self.table.name).text(SET_NAME, set.name());
            message.nest(ELEMENTS, |list| write_element(list, &element));
        });
        match self.socket.exchange(&request, &mut |_| {}) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
            outcome => outcome.map(|()| true),
        }
    }

    fn list<T>(&mut self, operation: i32, set: Option<Set>, read: fn(Attributes, &mut Vec<T>)) -> io::Result<Vec<T>> {
        let mut request = Writer::default();
        request.message(kind(operation), DUMP, family_number(self.table.family), |message| {
            set.iter().fold(message.text(OF_TABLE, self.table.name), |message, set| message.text(SET_NAME, set.name()));
        });
        let mut attempts = 0;
        loop {
            let mut found = Vec::new();
            let outcome = self.socket.exchange(&request, &mut |message| {
                if message.text(OF_TABLE) == Some(self.table.name) {
                    read(message, &mut found);
                }
            });
            match outcome {
                // Another program committed meanwhile, so the listing may have gaps.
                Err(error) if error.kind() == io::ErrorKind::Interrupted && attempts < 10 => attempts += 1,
                Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
                _ => return Ok(found),
            }
        }
    }
}
