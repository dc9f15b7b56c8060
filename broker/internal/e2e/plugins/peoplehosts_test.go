package plugins

import (
	"fmt"
	"net/http"
	"strings"

	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/service/admin"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/sdktest"
)

// people is what the contract suite needs of a host's users.
type people interface {
	addUser(name string, role sdk.Role, permissions ...string) sdktest.Caller
	DisableUser(id string, disabled bool)
	RemoveUser(id string)
	// request sends one such as "GET /alpha/members" in person.
	request(as sdktest.Caller, request string) string
	// nodeOf returns a function that sends requests as an AgentDock node of a user's.
	nodeOf(user sdktest.Caller, permissions ...string) func(request string) string
}

// answerOf returns a body, or for a failure "CODE: message".
func answerOf(resp testbed.Response) string {
	if resp.Status < http.StatusBadRequest {
		return strings.Trim(resp.Body, "\"\n")
	}
	if resp.Status == http.StatusUnauthorized {
		return "UNAUTHORIZED:"
	}
	failure := must.Decode[struct {
		Error struct{ Code, Message string }
	}](resp.Body).Error
	return failure.Code + ": " + failure.Message
}

func (h memoryHost) addUser(name string, role sdk.Role, permissions ...string) sdktest.Caller {
	return h.AddUser(name, role, permissions...)
}

func (h memoryHost) request(as sdktest.Caller, request string) string {
	method, path, _ := strings.Cut(request, " ")
	return answerOf(h.routes().WithToken(h.As(as).Token()).Do(method, path, ""))
}

func (h memoryHost) nodeOf(user sdktest.Caller, permissions ...string) func(string) string {
	return func(request string) string {
		status, body := h.As(user).CallBack(request, "", permissions...)
		return answerOf(testbed.Response{Status: status, Body: body})
	}
}

func (h *brokerHost) addUser(name string, role sdk.Role, permissions ...string) sdktest.Caller {
	user := h.NewUser(name, authz.Role(role))
	if len(permissions) > 0 {
		h.SetReach(name, admin.ScopeChange{Permissions: permissions})
	}
	if h.users == nil {
		h.users = map[string]*testbed.User{}
	}
	h.users[user.ID] = user
	return sdktest.Caller{UserID: user.ID}
}

func (h *brokerHost) DisableUser(id string, disabled bool) {
	h.EditUser(id, admin.UserChange{Disabled: &disabled})
	if user := h.users[id]; !disabled {
		user.SignInAs(user.Name, testbed.UserPassword)
	}
}

func (h *brokerHost) RemoveUser(id string) { h.Manage(http.MethodDelete, "/v1/users/"+id, nil, nil) }

func (h *brokerHost) request(as sdktest.Caller, request string) string {
	method, path, _ := strings.Cut(request, " ")
	if as.UserID == "" {
		return answerOf(h.routes().Do(method, path, ""))
	}
	return answerOf(h.users[as.UserID].API(method, path, nil))
}

func (h *brokerHost) nodeOf(user sdktest.Caller, permissions ...string) func(string) string {
	var pairing admin.Pairing
	if user.Delegated {
		h.Manage(http.MethodPost, "/v1/pairing-codes", map[string]string{"user": user.UserID}, &pairing)
	} else {
		pairing = h.users[user.UserID].NewPairingCode()
	}
	node := h.PairAgentDock(pairing.Code, fmt.Sprint("dock-", user.Delegated))
	switch grant := (fleet.Change{Allow: permissions}); {
	case len(permissions) == 0:
	case h.Plugin("alpha").PerUser: // only the node's user opens their private data to it
		h.users[user.UserID].Manage(http.MethodPatch, "/v1/nodes/"+node.ID, grant, nil)
	default:
		h.ChangeNode(node.ID, grant)
	}
	return func(request string) string {
		method, path, _ := strings.Cut(request, " ")
		return answerOf(node.Do(method, path, ""))
	}
}
