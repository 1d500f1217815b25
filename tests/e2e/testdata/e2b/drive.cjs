// Uses the stand-in through E2B's own client, which finds it by the E2B_* variables.
const assert = require('node:assert/strict')
const { Sandbox, CommandExitError, AuthenticationError, RateLimitError, SandboxNotFoundError } = require('e2b')

async function listed(metadata) {
  const pages = Sandbox.list({ query: { metadata } })
  const ids = []
  while (pages.hasNext) ids.push(...(await pages.nextItems()).map((item) => item.sandboxId))
  return ids
}

async function main() {
  await assert.rejects(Sandbox.create({ apiKey: 'e2b_bad0' }), AuthenticationError)
  await assert.rejects(Sandbox.create('nope'), /not found/)
  const metadata = { mark: 'a b&c' }
  const marked = [await Sandbox.create({ metadata }), await Sandbox.create({ metadata }), await Sandbox.create({ metadata })]
  await Sandbox.create('other')
  await assert.rejects(Sandbox.create(), RateLimitError)
  assert.deepEqual(await listed(metadata), marked.map((made) => made.sandboxId))

  const sandbox = await Sandbox.connect(marked[0].sandboxId)
  await sandbox.setTimeout(1000_000)
  assert.ok((await sandbox.getInfo()).endAt - Date.now() > 600_000)
  assert.equal(await sandbox.isRunning(), true)

  const { commands, files } = sandbox
  const greeted = await commands.run('echo "$V $(whoami) $PWD"; echo err >&2', { envs: { V: '中文' } })
  assert.deepEqual([greeted.exitCode, greeted.stdout, greeted.stderr], [0, '中文 user /home/user\n', 'err\n'])
  assert.equal((await commands.run('id -u', { user: 'root' })).stdout, '0\n')
  await assert.rejects(commands.run('exit 3'), (error) => error instanceof CommandExitError && error.exitCode === 3)

  const first = await commands.run('cat', { background: true, stdin: true })
  await first.disconnect()
  const again = await commands.connect(first.pid)
  await commands.sendStdin(first.pid, 'typed\n')
  await commands.closeStdin(first.pid)
  assert.equal((await again.wait()).stdout, 'typed\n')
  assert.equal(await commands.kill(first.pid), false)
  assert.equal(await (await commands.run('sleep 300', { background: true })).kill(), true)

  await files.write([{ path: '/workspace/a/one', data: '1' }, { path: '/workspace/two', data: '2' }])
  await commands.run('cat /workspace/a/one /workspace/two > both')
  assert.equal(await files.read('both'), '12')

  assert.deepEqual([await sandbox.kill(), await sandbox.kill(), await sandbox.isRunning()], [true, false, false])
  await assert.rejects(commands.run('true'), SandboxNotFoundError)
  console.log('passed')
}

main().catch((error) => {
  console.error(error)
  process.exit(1)
})
