// Runs a stand-in's `main` or `post`, with each input as a variable. Like many real actions, it finds bash on PATH.
const { spawnSync } = require("node:child_process");
const { appendFileSync } = require("node:fs");

const phase = process.env.STATE_started ? "post" : "main";
appendFileSync(process.env.GITHUB_STATE, "started=true\n");
const env = { ...process.env };
for (const name in process.env) {
  if (name.startsWith("INPUT_")) env[name.replaceAll("-", "_")] = process.env[name];
}
process.exit(spawnSync("bash", [`${__dirname}/action.sh`, phase], { env, stdio: "inherit" }).status ?? 1);
