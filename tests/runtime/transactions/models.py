"""The application's own tables."""

import enum
import uuid
from datetime import date

import sqlalchemy as sa
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column


class Base(DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "orders"
    id: Mapped[int] = mapped_column(primary_key=True)
    status: Mapped[str] = mapped_column(sa.String(20), default="new")
    kind: Mapped[str] = mapped_column(sa.String(20))
    __mapper_args__ = {"polymorphic_on": "kind", "polymorphic_identity": "plain"}


class GiftOrder(Order):
    __mapper_args__ = {"polymorphic_identity": "gift"}


class Line(Base):
    __tablename__ = "ledger"
    id: Mapped[int] = mapped_column(primary_key=True)
    text: Mapped[str] = mapped_column(sa.String(80))


class Size(enum.Enum):
    SMALL = 1
    LARGE = 2


class Slot(Base):
    __tablename__ = "slots"
    token: Mapped[uuid.UUID] = mapped_column(primary_key=True)
    day: Mapped[date] = mapped_column(primary_key=True)
    size: Mapped[Size] = mapped_column(primary_key=True)
    code: Mapped[bytes] = mapped_column(sa.LargeBinary().with_variant(sa.VARBINARY(8), "mysql"), primary_key=True)


class Opaque:
    def __init__(self, number):
        self.number = number


class OpaqueType(sa.TypeDecorator):
    impl = sa.Integer
    cache_ok = True

    def process_bind_param(self, value, dialect):
        return value.number


class Vault(Base):
    __tablename__ = "vaults"
    id = mapped_column(OpaqueType, primary_key=True, autoincrement=False)
