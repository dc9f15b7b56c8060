package api

import (
	"github.com/nexusd/nexusd/broker/internal/core/audit"
	"github.com/nexusd/nexusd/broker/internal/service/admin"
)

// These have moved, and stay until their users have followed.
type (
	TokenRequest = admin.TokenRequest
	NewToken     = admin.NewToken
	ScopeChange  = admin.ScopeChange
	Pairing      = admin.Pairing
	AuditList    = audit.Page
)

// CheckSegment has moved to admin.
var CheckSegment = admin.CheckSegment
