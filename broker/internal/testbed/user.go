package testbed

import (
	"encoding/json"
	"net/http"
	"net/url"

	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/core/user"
	"github.com/nexusd/nexusd/broker/internal/service/admin"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

// UserPassword is the password of each user that a test adds.
const UserPassword = "planted-user-password"

// User is a person who has accepted an invitation, and is signed in to the console and /v1.
type User struct {
	*WebClient
	ID, Name string
}

// Invite invites a user from the local socket.
func (b *Broker) Invite(name string, role authz.Role) (invitation admin.Invitation) {
	b.T.Helper()
	b.Manage(http.MethodPost, "/v1/users", admin.InviteRequest{Name: name, Role: role}, &invitation)
	return invitation
}

// NewUser invites a user, who accepts. A member reaches only their own nodes until SetReach.
func (b *Broker) NewUser(name string, role authz.Role) *User {
	b.T.Helper()
	return b.Accept(b.Invite(name, role))
}

// EditUser changes a user from the local socket.
func (b *Broker) EditUser(name string, change admin.UserChange) {
	b.T.Helper()
	b.Manage(http.MethodPatch, "/v1/users/"+url.PathEscape(name), change, nil)
}

// SetReach changes what a member reaches.
func (b *Broker) SetReach(name string, change admin.ScopeChange) {
	b.T.Helper()
	b.EditUser(name, admin.UserChange{ReachChange: admin.ReachChange{ScopeChange: change}})
}

// NewUser runs "nexusd user invite" with these arguments, such as "ada --role member --node nas". The user accepts.
func (d *Daemon) NewUser(args string) *User {
	d.T.Helper()
	return d.Accept(must.Decode[admin.Invitation](d.Sh("nexusd user invite --json " + args)))
}

// Accept opens an invitation in a new browser, and chooses UserPassword.
func (c Client) Accept(invitation admin.Invitation) *User {
	c.T.Helper()
	web, page := c.NewWebClient(), must.Get(url.Parse(invitation.URL)).RequestURI()
	web.Get(page).Contains(c.T, http.StatusOK, "invited")
	resp := web.Submit(page, "user", invitation.Name, "new_password", UserPassword, "repeated", UserPassword)
	check.Equal(c.T, "accepting the invitation: "+resp.Body, resp.Status, http.StatusSeeOther)
	return &User{web, invitation.ID, invitation.Name}
}

// SignInAs submits the sign-in form, with more fields if there are any.
func (web *WebClient) SignInAs(name, password string, more ...string) Response {
	return web.Submit("/console/sign-in", append(more, "user", name, "password", password)...)
}

// API makes a request to /v1 with the sign-in. body is nil, JSON text, or a value to encode.
func (web *WebClient) API(method, path string, body any) Response {
	text, isText := body.(string)
	if !isText && body != nil {
		text = must.Encode(body)
	}
	return web.Do(method, path, text, user.CSRFHeader, web.CSRF)
}

// Manage is API for a request that must succeed. answer may be nil.
func (web *WebClient) Manage(method, path string, body, answer any) {
	web.T.Helper()
	resp := web.API(method, path, body)
	if resp.Status >= http.StatusMultipleChoices {
		web.T.Fatalf("%s %s: %d %s", method, path, resp.Status, resp.Body)
	}
	if answer != nil {
		must.Do(json.Unmarshal([]byte(resp.Body), answer))
	}
}

// NewToken has the user make a token of their own, and returns a client of /mcp that sends it.
func (u *User) NewToken(request admin.TokenRequest) Client {
	u.T.Helper()
	var created admin.NewToken
	u.Manage(http.MethodPost, "/v1/tokens", request, &created)
	client, withoutCookies := u.WithToken(created.Secret), *u.HTTP
	withoutCookies.Jar = nil
	client.HTTP = &withoutCookies
	return client
}

// NewPairingCode has the user ask for a code that pairs a node of their own.
func (u *User) NewPairingCode() (pairing admin.Pairing) {
	u.T.Helper()
	u.Manage(http.MethodPost, "/v1/pairing-codes", nil, &pairing)
	return pairing
}
