//! Finding a function by its name, and giving its arguments the types that it takes.

use itertools::Itertools;

use super::types::{Class, Form, Type, Typed};
use super::{Context, arrays, builtin, casts, json, logic, numbers, text, time};
use crate::{Error, Result};

/// A call of a function, an aggregate or an operator.
pub(super) struct Call<'a> {
    pub context: &'a Context,
    pub name: &'a str,
    pub args: &'a [Typed],
}

pub(super) fn scalar(context: &Context, name: &str, args: &[Typed]) -> Result<Typed> {
    let call = Call { context, name, args };
    for topic in [logic::call, numbers::call, time::call, text::call, json::call, arrays::call, builtin::call]
    {
        if let Some(result) = topic(&call)? {
            return Ok(result);
        }
    }
    Err(call.mismatch())
}

impl Call<'_> {
    pub fn mismatch(&self) -> Error {
        let kinds = self.args.iter().map(|arg| &arg.kind);
        Error::invalid(if self.name.starts_with(char::is_alphabetic) {
            let (name, kinds) = (self.name, kinds.format(", "));
            format!("there is no function {name}({kinds}): check its name, and cast its arguments if need be")
        } else {
            let (name, kinds) = (self.name, kinds.format(" and "));
            format!("there is no operator {name} for {kinds}: cast an operand")
        })
    }

    pub fn class(&self, arg: usize) -> Class {
        self.args[arg].class()
    }

    /// The argument if it is of a class that is `wanted`, or else text read as `kind`.
    pub fn or_read(&self, arg: usize, wanted: impl Fn(Class) -> bool, kind: &Type) -> Result<Typed> {
        match self.args[arg].clone() {
            value if wanted(value.class()) => Ok(value),
            value if value.class().is_textual() => casts::cast(self.context, value, kind),
            _ => Err(self.mismatch()),
        }
    }

    pub fn of_type(&self, arg: usize, kind: &Type) -> Result<Typed> {
        self.or_read(arg, |class| class == kind.class(), kind)
    }

    /// Any value can be given where text is wanted. A JSON column is the text that was sent.
    pub fn text(&self, arg: usize) -> Result<Typed> {
        match self.args[arg].clone() {
            value if value.kind.form == Form::JsonText && value.class() == Class::Json => {
                Ok(value.with(Form::Plain))
            }
            value => casts::cast(self.context, value, &Type::TEXT),
        }
    }

    pub fn texts(&self) -> Result<Vec<Typed>> {
        (0..self.args.len()).map(|arg| self.text(arg)).collect()
    }

    pub fn integer(&self, arg: usize) -> Result<Typed> {
        match &self.args[arg] {
            value if value.kind.data.is_integer() && value.class().is_number() => Ok(value.clone()),
            value if value.kind.form == Form::Integral => {
                casts::cast(self.context, value.clone(), &Type::INT)
            }
            _ => self.of_type(arg, &Type::BIGINT),
        }
    }

    /// An integer of 32 bits, which leaves room for arithmetic in 64.
    pub fn small_integer(&self, arg: usize) -> Result<Typed> {
        casts::cast(self.context, self.integer(arg)?, &Type::INT)
    }

    /// Text is read as a float, unless another argument is a decimal.
    pub fn number(&self, arg: usize) -> Result<Typed> {
        let has_decimal = self.args.iter().any(|arg| arg.class() == Class::Numeric);
        if has_decimal {
            self.exact_or_float(arg)
        } else {
            self.or_read(arg, Class::is_number, &Type::DOUBLE)
        }
    }

    /// Text is read as a decimal.
    pub fn exact_or_float(&self, arg: usize) -> Result<Typed> {
        match self.args[arg].clone() {
            value if value.class().is_textual() => casts::to_numeric(self.context, value),
            _ => self.or_read(arg, Class::is_number, &Type::NUMERIC),
        }
    }

    pub fn exact(&self, arg: usize) -> Result<Typed> {
        Some(self.exact_or_float(arg)?)
            .filter(|value| value.class() != Class::Float)
            .ok_or_else(|| self.mismatch())
    }

    /// A timestamp of either kind. A date is its midnight in the session's zone.
    pub fn timestamp(&self, arg: usize) -> Result<Typed> {
        match self.or_read(arg, Class::is_dated, &Type::instant())? {
            date if date.class() == Class::Date => casts::cast(self.context, date, &Type::instant()),
            timestamp => Ok(timestamp),
        }
    }

    /// Any text may hold JSON.
    pub fn json(&self, arg: usize) -> Result<Typed> {
        match self.class(arg) {
            Class::Text => Ok(self.args[arg].clone()),
            _ => self.of_type(arg, &Type::JSON),
        }
    }

    pub fn array(&self, arg: usize) -> Result<Typed> {
        self.of_type(arg, &Type::TEXT.array())
    }

    /// An array, as one of texts.
    pub fn text_array(&self, arg: usize) -> Result<Typed> {
        casts::cast(self.context, self.array(arg)?, &Type::TEXT.array())
    }
}
