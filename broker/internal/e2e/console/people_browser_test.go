//go:build browser

package console

import (
	"testing"

	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/browser"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

func TestAMemberJoinsWorksAndIsDisabledInABrowser(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	startLaptop(d)
	root := browser.NewOwnersTab(d)
	root.Menu("Account & Sessions")
	root.Press("invite someone")
	root.Fill("[name=name]", "ada")
	root.Tick("Some shared machines")
	root.Tick("laptop")
	root.Shows("Invite someone", "Only their own machines")
	root.Press("Make the invitation")
	root.Shows("Send them this link", "Own machines and laptop", "Copy")

	ada := browser.NewTab(t)
	ada.Open(root.Text("#invitation code"))
	ada.Shows("Join this broker", "Member")
	ada.Fill("[name=new_password]", testbed.UserPassword, "[name=repeated]", testbed.UserPassword)
	ada.Press("Save and sign in")
	ada.Shows("Welcome, ada", "Shared with you")

	ada.Press("Pair a device")
	ada.Press("Make a pairing code")
	d.Sh(ada.Text("#pairing code") + " --name desk --state-dir desk-state; mkdir hers; echo text >hers/diary.txt")
	d.Start("agentlink run --state-dir desk-state --share-write hers")
	ada.Await("desk is paired", "Online")
	ada.Press("desk")
	ada.Shows("An admin can share it", "Yours, personal")

	ada.Menu("MCP Access")
	ada.Press("New token")
	ada.Fill("[name=name]", "script")
	ada.Shows("All machines within your reach")
	ada.Press("Make the token")
	script := d.WithToken(ada.Text("#token code"))
	const onLaptop = `{"node_id":"laptop"}`
	check.Contains(t, script.Call("list_dir", onLaptop).Text(t), "notes.txt")

	// The client's callback is a page of the broker's, so that the browser goes nowhere else.
	callback := d.URL + "/healthz"
	app := d.RegisterOAuthClient(
		must.Encode(map[string]any{"client_name": "Editor", "redirect_uris": []string{callback}}),
	)
	ada.Open(d.URL + app.AuthorizeURL("redirect_uri", callback))
	ada.Tick("Ask me first")
	ada.Shows("Signed in as ada", "Editor")
	ada.Press("Allow")
	code := must.Decode[string](evaluate(ada, `return new URLSearchParams(location.search).get("code")`))
	editor := d.WithToken(app.Exchange(code, "redirect_uri", callback).Access)

	ada.Open(d.URL + "/console/activity")
	root.Menu("Activity")
	held := editor.CallAsync("file_write",
		`{"node_id":"desk","path":"diary.txt","content":"Dear diary","overwrite":true}`)
	root.Shows("Only ada can see its arguments", "Editor wants to call file_write")
	check.Lacks(t, root.Text("main"), "diary.txt")
	ada.Shows("Waiting for your approval", "diary.txt")
	ada.Confirm("Allow", "Let Editor call file_write", "diary.txt")
	check.Receive(t, held).Text(t)
	check.Contains(t, d.Sh("cat hers/diary.txt"), "Dear diary")

	// Text looks a node up by an id, which is stale just after a page has loaded itself again.
	adasPage := func() string {
		ada.AwaitValue("document.readyState", "complete")
		return evaluate(ada, "return main.innerText")
	}
	ada.Open(d.URL + "/console/files?node=laptop")
	ada.Await("notes.txt")
	root.Menu("People")
	root.Shows("Everyone who can sign in", "Active")
	root.Press("ada")
	root.Shows("Name, role and reach", "desk", "script", "Editor")
	root.Tick("Only their own machines")
	root.Press("Save")
	root.Await("It is saved", "Own machines only")
	check.Equal(t, "the call succeeds", script.Call("list_dir", onLaptop).Succeeded(), false)
	ada.Await("You have no such node")
	check.Lacks(t, adasPage(), "notes.txt", "laptop")

	ada.Menu("MCP Access")
	d.Sh("nexusd user edit ada --role auditor")
	ada.Await("Anyone", "everything")
	check.Lacks(t, adasPage(), "New token", "Revoke")
	menu := evaluate(ada, `return document.querySelector("#menu").textContent`)
	check.Contains(t, menu, "Auditor", "People")
	check.Lacks(t, menu, "Files")
	ada.Open(d.URL + "/console/pair")
	ada.Shows("This is not open to you")
	ada.Open(d.URL + app.AuthorizeURL("redirect_uri", callback))
	ada.Shows("You cannot connect a client")
	ada.Open(d.URL + "/console/people/ada")
	ada.Shows("Sign-ins", "This browser")

	root.Confirm("Disable", "Disable ada?")
	ada.Await("User name", "Sign in")
	check.Equal(t, "her token works", d.Accepts(script.Token), false)
	root.Confirm("Remove", "1 token, 1 OAuth grant, 1 personal node", "private data")
	root.Await("ada is removed")
}
