// Prints where the SDK's record types, which are written by hand, differ from what it makes of a
// message that has every field set. The argument is the folder of the installed package.

import { readdirSync } from "node:fs";
import { create, createRegistry } from "@bufbuild/protobuf";
import { reflect } from "@bufbuild/protobuf/reflect";
import ts from "typescript";

const dist = `${process.argv[2]}/dist/esm`;
const { toRecord } = await import(`${dist}/messages/to-record.js`);
const stubs = readdirSync(`${dist}/gen/sandmesh/v1`).filter((name) => name.endsWith(".js"));
const modules = await Promise.all(stubs.map((name) => import(`${dist}/gen/sandmesh/v1/${name}`)));
const registry = createRegistry(...modules.flatMap(Object.values).filter((d) => d.kind === "file"));

const source = `${dist}/messages/to-record.d.ts`;
const program = ts.createProgram([source], {
  strict: true,
  module: ts.ModuleKind.Node16,
  types: [],
});
const checker = program.getTypeChecker();
const declared = program.getSourceFile(source).statements.find((s) => s.name?.text === "Records");
const differences = [];

/** Returns the record of a message that has only `field` set, to `number` if it is an enum. */
function recordWith(field, number) {
  const message = reflect(field.parent, create(field.parent), false);
  const value = field.message ? reflect(field.message) : (number ?? field.scalar);
  const scalar = { 8: true, 9: "1" }[field.scalar];
  if (field.fieldKind === "list") message.get(field).add(scalar ?? value);
  else if (field.fieldKind !== "map") message.set(field, scalar ?? value);
  return toRecord(field.parent, message.message);
}

function compare(schema, type) {
  const unseen = new Map(type.getProperties().map((property) => [property.name, property]));
  for (const field of schema.fields) {
    const record = recordWith(field, field.enum && 1);
    const name = [field.localName, `${field.localName}Ms`].find((each) => each in record);
    if (!name) continue;
    const path = `${schema.name}.${name}`;
    if (!unseen.has(name)) {
      differences.push(`${path} has no type`);
      continue;
    }
    let own = checker.getTypeOfSymbol(unseen.get(name)).getNonNullableType();
    unseen.delete(name);
    if (checker.isArrayType(own) !== (field.fieldKind === "list")) differences.push(path);
    if (checker.isArrayType(own)) own = checker.getTypeArguments(own)[0];
    const [value] = [record[name]].flat();
    if (field.enum) {
      const words = field.enum.values.slice(1).flatMap((v) => recordWith(field, v.number)[name]);
      if (`${words.sort()}` !== `${own.types.map((t) => t.value).sort()}`) differences.push(path);
    } else if (field.message?.typeName.startsWith("sandmesh.")) {
      compare(field.message, own);
    } else if (typeof value !== "object" || value instanceof Date) {
      const kind = value instanceof Date ? "Date" : typeof value;
      if (checker.typeToString(own) !== kind) differences.push(`${path} is a ${kind}`);
    }
  }
  // It is sent, and never returned.
  if (schema.name === "InlineSecret") unseen.delete("value");
  differences.push(...[...unseen.keys()].map((name) => `${schema.name}.${name} is never given`));
}

for (const member of declared.members) {
  compare(registry.getMessage(member.name.text), checker.getTypeFromTypeNode(member.type));
}
console.log(JSON.stringify(differences));
