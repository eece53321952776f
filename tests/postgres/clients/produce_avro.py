"""Writes Avro records to a topic with confluent-kafka's serializer, for ../../connections/avro.rs."""

import json
import sys
from decimal import Decimal
from typing import Any

from confluent_kafka import Producer
from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.serialization import MessageField, SerializationContext

brokers, url, topic, schemas, records = sys.argv[1:]
registry = SchemaRegistryClient({"url": url})


def serialized(part: tuple[int, dict[str, Any]] | None) -> bytes | None:
    if part is None:
        return None
    number, datum = part
    if "price" in datum:
        datum["price"] = Decimal(datum["price"])
    settings = {"subject.name.strategy": lambda *_: str(number)}
    serializer = AvroSerializer(registry, json.dumps(json.loads(schemas)[number - 1]), conf=settings)
    record: bytes | None = serializer(datum, SerializationContext(topic, MessageField.VALUE))
    return record


producer = Producer({"bootstrap.servers": brokers})
for key, value in json.loads(records):
    producer.produce(topic, key=serialized(key), value=serialized(value))
sys.exit(producer.flush(60))
