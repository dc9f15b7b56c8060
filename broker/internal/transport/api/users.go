package api

import (
	"net/http"

	"github.com/nexusd/nexusd/broker/internal/core/user"
	"github.com/nexusd/nexusd/broker/internal/service/admin"
)

// UserList answers ListUsers.
type UserList struct {
	Users []user.Info `json:"users"`
}

// The routes that manage users.
var (
	GetMe = Route[None, user.Info]{
		Pattern: "GET /v1/me", ID: "getMe", Summary: "Show the user for whom this credential acts",
		serve: func(r *request, _ None) (user.Info, error) { return r.admin.Me() },
	}
	ListUsers = Route[None, UserList]{
		Pattern: "GET /v1/users", ID: "listUsers", Summary: "List the users",
		serve: func(r *request, _ None) (UserList, error) { return UserList{r.admin.Users()}, nil },
	}
	InviteUser = Route[admin.InviteRequest, admin.Invitation]{
		Pattern: "POST /v1/users", ID: "inviteUser", Summary: "Invite a user, with a link that is shown only now",
		Required: []string{"name"}, Status: http.StatusCreated,
		serve: func(r *request, body admin.InviteRequest) (admin.Invitation, error) { return r.admin.InviteUser(body) },
	}
	GetUser = Route[None, user.Info]{
		Pattern: "GET /v1/users/{user}", ID: "getUser", Summary: "Show a user and their sign-ins, by id or name",
		serve: func(r *request, _ None) (user.Info, error) { return r.admin.FindUser(r.PathValue("user")) },
	}
	EditUser = Route[admin.UserChange, user.Info]{
		Pattern: "PATCH /v1/users/{user}", ID: "editUser",
		Summary: "Rename, disable or enable a user, or change their role or reach",
		serve: func(r *request, change admin.UserChange) (user.Info, error) {
			return r.admin.EditUser(r.PathValue("user"), change)
		},
	}
	RemoveUser = Route[None, user.Info]{
		Pattern: "DELETE /v1/users/{user}", ID: "removeUser",
		Summary: "Remove a user, with their credentials, personal nodes and private data",
		serve: func(r *request, _ None) (user.Info, error) {
			return r.admin.RemoveUser(r.Context(), r.PathValue("user"))
		},
	}
)
